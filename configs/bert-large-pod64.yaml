# BERT-Large pretraining at sequence length 128 on a Bow Pod64.
# Graphcore's Pod16 layout with four times the replicas. It published 19,353 sequences/s, measured
# (graphcore.cn/performance-results).
# Layout: github.com/graphcore/examples at 187775b1, applications/popart/bert/configs/mk2/pretrain_large_128.json
version: 1

model: bert-large
task: mlm
vocab_size: 30400
attention_dropout: 0.0
activation: gelu_tanh # the form that PopLibs computes
float32_norms: false
fused_qkv: true # one product, as the timing model's calibration has it; the vendor's file sets split_qkv
sequence_length: 128
mask_rate: 0.15625 # 20 tokens a row
packing: false

optimizer: lamb
learning_rate: 0.006 # the schedule and the loss scale are ours, and have not been run to convergence
warmup: 0.28
steps: 7038
batch_size: 65536
micro_batch_size: 8
replicas: 16

system: bow-pod64
stages: [layer_3, layer_10, layer_17] # 3, 7, 7 and 7 layers; the tied head returns to IPU 0
memory_proportion: [0.15, 0.25, 0.25, 0.25]
recompute_layers: true
offload: optimizer
precision: float16-sr
partials: float16
loss_scale: 512
