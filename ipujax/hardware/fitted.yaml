# Written by `ipujax calibrate`.
version: 1
base: bow
product_cycles: 300
convolution_cycles: 1000
float32_block_cycles: 90
rearrange_element_cycles: 2
send_byte_cycles: 0.1
index_scan_cycles: 0.934
index_word_cycles: 1.29
gather_cycles: 756
split_gather_cycles: 4180
scatter_cycles: 2110
scatter_word_cycles: 6.6
streaming_bytes_per_second: 11000000000
streaming_copy_seconds: 0.000008
host_call_seconds: 0.001
update_byte_seconds: 0.00000000003
