"""The tuner for inference: the most throughput within a latency, the least latency, or the fewest IPUs.

service  a function as shapes, with its traces and reports; and what counts as better
search   estimates for many layouts, and reports on the best of them
results  what comes back, and its plot
entry    the arguments
"""
