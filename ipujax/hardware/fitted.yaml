# Written by `ipujax calibrate`.
version: 1
base: bow
product_cycles: 235  # [fitted] fixed cycles of a product, beyond launching its kernel
convolution_cycles: 376  # [fitted] further cycles of a convolution
float32_block_cycles: 91.7  # [fitted] further cycles for each block of float32 weights
sparse_block_cycles: 79.8  # [fitted] cycles to start the matrix unit on a block of a sparse product
sparse_slot_cycles: 1.63  # [fitted] cycles to multiply a vector by an element of a sparse product
rearrange_element_cycles: 2.33  # [fitted] cycles to copy an element into another order
send_byte_cycles: 0.113  # [fitted] cycles that an exchange lasts longer for each byte a tile sends
index_scan_cycles: 0.945  # [fitted] cycles for each slot counted in looking at an index
index_word_cycles: 1.27  # [fitted] cycles for each slot counted in serving an index
gather_cycles: 726  # [fitted] fixed cycles of a gather
split_gather_cycles: 3700  # [fitted] further cycles of a gather whose rows lie on several tiles
scatter_cycles: 1930  # [fitted] fixed cycles of a scatter
scatter_word_cycles: 6.69  # [fitted] cycles to prepare and store each 4 bytes of a scatter's result
ipu_streaming_bytes_per_second: 4470000000  # [fitted] the rate at which an IPU's kernels use Streaming Memory
ipu_copy_bytes_per_second: 10100000000  # [fitted] the rate at which an IPU loads or stores whole tensors
host_call_seconds: 0.00095  # [fitted] seconds for each call of a pipeline or training step
ipu_sync_seconds: 0.00000304  # [fitted] seconds that each further machine adds to a sync
streaming_copy_seconds: 0.00000873  # [fitted] seconds to start a copy to or from Streaming Memory
