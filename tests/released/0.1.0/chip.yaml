version: 1
base: bow
ipus: 2
tiles: 4
clock_hz: 2e9
