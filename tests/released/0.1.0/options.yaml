# Options of ipujax.train_step. ipujax.analysis.tuning.load_options reads them.
version: 1
train_step:
  system:
    base: gc200
    name: chip
    ipus: 2
    tiles: 4
    clock_hz: 2000000000.0
  micro_batches: 1
  replicas: 2
  schedule: grouped
  recompute: false
  offload: null
  stages: auto
  memory_proportion: 1.0
