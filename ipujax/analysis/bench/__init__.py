"""The benchmarks behind `ipujax bench`. Each is a module whose `run` returns a list of `ResultTable`s.

Nothing here imports JAX, so that the command can list them at once.
"""

BENCHMARKS = {
    "accuracy": "modeled against measured times and memory, for published runs",
    "models": "BERT and GNN steps across chips and Pods, and batch-1 latency",
    "workloads": "where the IPU wins and loses against an A100",
    "gnn-ops": "matmul, addmm and indexed reductions on an IPU, an A100 and an RDU",
    "residency": "IPU against A100 as weights outgrow SRAM",
    "sparse": "where a block-sparse product beats a dense one, with measured points",
    "emulator": "this emulator's own speed and memory, measured on this machine",
}
