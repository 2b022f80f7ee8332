# [fitted] Written by `python benchmarks/refit.py`, from the errors on families that were left out.
products: 0.14
gathers and scatters: 0.14
other kernels: 0.19
exchange: 0.15
off chip: 0.3
sparse products: 0.28
