version: 1
output: /tmp/fixtures/single
seed: 0
model:
  path: null
  preset: tiny
  config:
    hidden_size: 16
    intermediate_size: 16
    num_hidden_layers: 1
    num_attention_heads: 2
  trust_remote_code: false
  load_in_4bit: false
  cache: null
tokenizer:
  path: null
  vocab_size: 270
  keep_size: false
  chat_template: null
  special_tokens: []
  date: null
data:
  train:
  - path: /tmp/fixtures/text.txt
    weight: null
    name: null
    columns: {}
    split: null
    subset: null
  valid: []
  test: []
  split:
  - 80.0
  - 20.0
  - 0.0
  seq_len: 16
  loss_on: assistant
  pack: true
  shuffle: true
  shuffle_documents: false
  reset_position_ids: false
  reset_attention_mask: false
  eod_mask_loss: false
  cache: cache
lora: null
ternary: null
distill: null
optim:
  name: muon
  lr: 0.005
  min_lr: 0.0
  warmup_steps: 1
  warmup_ratio: null
  schedule: wsd
  decay_ratio: 0.4
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.25
  clip: 1.0
train:
  steps: 6
  epochs: null
  rows: null
  global_batch: 3
  micro_batch: auto
  accumulation: null
  precision: fp32
  tf32: false
  compile: false
  recompute: false
  device: cpu
  resume: null
  accept_changes: []
  stop_at: 3
  max_minutes: null
parallel:
  backend: auto
  offload: false
  deepspeed_config: null
  zero_stage: null
  shard_size: null
eval:
  every: 0
  batches: 100
  at_start: false
  micro_batch: null
checkpoint:
  every: null
  every_minutes: 30.0
  keep: 3
log:
  every: 1
  to: []
  dir: null
  project: null
  name: null
  samples: 0
  sample_tokens: 64
