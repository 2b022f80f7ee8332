# Written by `ipujax calibrate`.
version: 1
base: bow
launch_cycles: 249  # [fitted] cycles to start a kernel's workers
amp_block_cycles: 174  # [fitted] cycles for each block of weights in the matrix unit, beyond loading it
vector_slot_cycles: 0.782  # [fitted] cycles for each slot counted in an elementwise kernel
reduce_slot_cycles: 0.483  # [fitted] cycles for each slot counted in a reduction
send_byte_cycles: 0.115  # [fitted] cycles that an exchange lasts longer for each byte a tile sends
index_scan_cycles: 0.934  # [fitted] cycles for each slot counted in looking at an index
index_word_cycles: 1.29  # [fitted] cycles for each slot counted in serving an index
gather_cycles: 756  # [fitted] fixed cycles of a gather
split_gather_cycles: 4180  # [fitted] further cycles of a gather whose rows lie on several tiles
scatter_cycles: 2110  # [fitted] fixed cycles of a scatter
scatter_word_cycles: 6.6  # [fitted] cycles to prepare and store each 4 bytes of a scatter's result
streaming_copy_seconds: 0.000266  # [fitted] seconds to start a copy to or from Streaming Memory
