# Written by `ipujax calibrate`.
version: 1
base: bow
launch_cycles: 248  # [fitted] cycles to start a kernel's workers
amp_block_cycles: 179  # [fitted] cycles for each block of weights in the matrix unit, beyond loading it
vector_slot_cycles: 0.78  # [fitted] cycles for each slot counted in an elementwise kernel
reduce_slot_cycles: 0.454  # [fitted] cycles for each slot counted in a reduction
send_byte_cycles: 0.115  # [fitted] cycles that an exchange lasts longer for each byte a tile sends
index_scan_cycles: 0.95  # [fitted] cycles to look at one index
index_word_cycles: 1.37  # [fitted] cycles for each slot counted in serving an index
gather_cycles: 791  # [fitted] fixed cycles of a gather
split_gather_cycles: 2000  # [fitted] further cycles of a gather whose rows lie on several tiles
scatter_cycles: 2110  # [fitted] fixed cycles of a scatter
scatter_word_cycles: 6.61  # [fitted] cycles to prepare and store each 4 bytes of a scatter's result
streaming_copy_seconds: 0.000264  # [fitted] seconds to start a copy to or from Streaming Memory
