"""Strict execution has a store for each tile, and kernels that see one tile's blocks.

An exchange is the only thing that crosses from tile to tile, and it is built from its record alone. So
a plan that is wrong gives a wrong result here, or stops with `Undelivered`.

    stores      what the tiles hold, and the addresses of blocks
    fabric      exchanges
    kernels     what a tile computes
    supersteps  a program, under `jax.jit`
    transfers   between IPUs, around an update
    emulation   a program, one superstep at a time
    receipts    the bytes that each tile receives meanwhile
"""
