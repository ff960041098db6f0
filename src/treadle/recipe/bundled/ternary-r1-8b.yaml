# DeepSeek-R1-Distill-Llama-8B to ternary weights, on OpenThoughts, under ZeRO-3.
#   treadle train ternary-r1-8b --nproc 8 --lambda_schedule true --lambda_warmup 1000 --should_rms true
seed: 42
model:
  path: deepseek-ai/DeepSeek-R1-Distill-Llama-8B
data:
  train: open-thoughts/OpenThoughts-114k
  seq_len: 12288
  loss_on: all
  pack: false
  split: [1, 0, 0]
ternary:
  norm: all
  schedule: constant
  head: true
optim:
  lr: 5e-5
  schedule: linear
  betas: [0.9, 0.999]
train:
  steps: 4000
  micro_batch: 1
  accumulation: 4
  precision: bf16
  recompute: true
parallel:
  backend: deepspeed
  zero_stage: 3
checkpoint:
  every: 1000
  keep: null
