# An imagined chip: a Bow with fewer, larger tiles and twice the exchange rate.
# Use it wherever a system is named: ipujax.jit(fn, system="configs/systems/wide-exchange.yaml").
version: 1
base: bow
tiles: 1024
tile_bytes: 1048576
exchange_bytes_per_cycle: 8
