# LoRA on weighted Megatron files.
#   treadle train lora-megatron --model-name-or-path MODEL --data-path 0.7 songs 0.3 speech --train-iters 1000
seed: 1234
data:
  seq_len: 8192
  split: [960, 30, 10]
lora:
  r: 64
  alpha: 32
  dropout: 0.1
  targets: [q_proj, k_proj, v_proj, o_proj]
optim:
  lr: 5e-4
  warmup_ratio: 0.03
  weight_decay: 0.01
train:
  micro_batch: 1
  accumulation: 1
eval:
  every: 1000
checkpoint:
  every: 100
  keep: null
log:
  every: 100
