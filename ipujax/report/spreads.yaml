# [fitted] Written by `python benchmarks/refit.py`, from the errors on families that were left out.
products: 0.15
gathers and scatters: 0.22
other kernels: 0.22
exchange: 0.16
off chip: 0.45
sparse products: 0.29
