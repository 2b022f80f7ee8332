# Chips and machines. An entry starts from its `base`; the constants of fitted.yaml apply to all.
# Marks: [spec] stated by Graphcore, [measured] on hardware, [derived] from other figures here,
# [assumed] not published. "PopLibs" is github.com/graphcore/poplibs; guides and datasheets are at
# docs.graphcore.ai; "Citadel" is arXiv:1912.03413, known here only through summaries. "eeNews" is
# eenewseurope.com/en/graphcore-details-power-for-bow-ai-unit, which reports Graphcore's figures.

gc200:
  topology: ladder                        # [spec] IPU-M2000 and POD16 datasheets
  ipus: 1
  tiles: 1472                             # [spec] IPU Programmer's Guide
  io_tiles: 0
  tile_bytes: 638976                      # [spec] the same
  workers: 6                              # [spec] the same
  amp_units: 16                           # [spec] PopLibs, poplin/PerformanceEstimation.hpp
  ipus_per_machine: 4                     # [spec] IPU-M2000 datasheet
  ipus_per_rack: 64                       # [spec] POD64 datasheet
  hosts: 1
  streaming_bytes: 256000000000           # [spec] Bow-2000 datasheet; the chip ships only in a machine
  clock_hz: 1.33e+9                       # [measured] profiles in Graphcore's Poplar tutorial 6
  float32_macs_per_cycle: 16              # [derived] POD64 datasheet, 3.994 PFLOP/s
  mixed_macs_per_cycle: 32                # [spec] instruction f16v4sisoamp
  float16_macs_per_cycle: 64              # [spec] IPU Programmer's Guide
  float8_macs_per_cycle: 64               # [assumed] no float8 unit: widened to float16
  exchange_bytes_per_cycle: 4             # [spec] PopLibs, popnn/Net.hpp (2016)
  exchange_cycles: 100                    # [spec] PopLibs, popnn/CTCLossPlan.cpp
  sync_cycles: 90                         # [spec] the same
  launch_cycles: 170                      # [spec] PopLibs, popops/popopsCycleEstimators.cpp: 120 to 235
  amp_block_cycles: 145                   # [spec] PopLibs, poplin/PerformanceEstimation.hpp: 139 to 153
  vector_slot_cycles: 1                   # [spec] a tile issues one instruction a cycle
  reduce_slot_cycles: 1                   # [spec] the same
  rearrange_cycles: 587                   # [spec] PopLibs' regression for rearranging an operand
  link_bytes_per_second: 26.5e+9          # [measured] gc-iputraffictest manual: 423 Gbit/s, both ways
  link_hop_seconds: 0.6e-6                # [measured] Citadel, on GC2; not published for this chip
  gateway_bytes_per_second: 25.0e+9       # [spec] Bow-2000 datasheet: 2 x 100 Gbit/s
  gateway_hop_seconds: 5.0e-6             # [assumed] typical of switched Ethernet
  collective_efficiency: 0.85             # [assumed] the link efficiency in that file
  host_bytes_per_second: 3.3e+9           # [measured] gc-hosttraffictest manual: 26.4 Gbit/s into the tiles
  host_server_bytes_per_second: 12.5e+9   # [assumed] one 100 Gbit/s Ethernet port
  host_round_trip_seconds: 17.6e-6        # [measured] Citadel, on GC2: 8.8 us each way
  streaming_bytes_per_second: 38.4e+9     # [derived] two DDR4-2400 channels
  watts_per_ipu: 375.0                    # [derived] eeNews: 1.5 kW for an IPU-M2000 of four

bow:
  base: gc200
  clock_hz: 1.85e+9                       # [measured] graphcore-research/tessellate-ipu, peak FLOPs notebook
  watts_per_ipu: 312.5                    # [derived] eeNews: 1.25 kW on average for a Bow-2000 of four

c600:
  base: gc200
  topology: line                          # [spec] C600 datasheet
  ipus_per_machine: 8                     # [spec] the same
  streaming_bytes: 0                      # [spec] the same
  clock_hz: 1.49e+9                       # [derived] the same, 280 TFLOP/s
  float8_macs_per_cycle: 128              # [derived] the same, 560 TFLOP/s
  link_bytes_per_second: 32.0e+9          # [derived] the same: 2 links of 16 GB/s each way
  host_bytes_per_second: 16.0e+9          # [assumed] PCIe Gen4 x8
  host_server_bytes_per_second: 64.0e+9   # [assumed] PCIe lanes of one server
  watts_per_ipu: 185.0                    # [spec] C600 datasheet: the card's thermal design power

gc2:
  base: gc200
  tiles: 1216                             # [spec] PopLibs, popnn/Net.hpp (2016)
  tile_bytes: 262144                      # [spec] the same
  amp_units: 8                            # [spec] the same
  ipus_per_machine: 2                     # [spec] Citadel: the C2 card
  streaming_bytes: 0
  clock_hz: 1.6e+9                        # [spec] Citadel
  float32_macs_per_cycle: 8               # [derived] Citadel, 31.1 TFLOP/s
  float16_macs_per_cycle: 32              # [derived] Citadel, 124.5 TFLOP/s
  float8_macs_per_cycle: 32               # [assumed] widened to float16
  link_bytes_per_second: 28.0e+9          # [measured] Citadel
  host_bytes_per_second: 6.0e+9           # [measured] Citadel
  host_server_bytes_per_second: 48.0e+9   # [assumed] eight cards at that rate
  watts_per_ipu: null                     # no published figure is known here

c2: {base: gc2, ipus: 2}
m2000: {base: gc200, ipus: 4}
bow-2000: {base: bow, ipus: 4}
