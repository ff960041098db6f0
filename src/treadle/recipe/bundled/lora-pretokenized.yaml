# LoRA on a `save_to_disk` data set of input_ids and labels.
#   treadle train lora-pretokenized --model-path MODEL --dataset FOLDER
seed: 42
data:
  pack: false
  split: [1, 0, 0]
  seq_len: 131072  # cut to the model's context, so that rows stay whole
lora:
  r: 4
  alpha: 8
  dropout: 0.05
  targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
optim:
  lr: 5e-5
  schedule: linear
  betas: [0.9, 0.999]
train:
  steps: 500
  micro_batch: 1
  accumulation: 1
  precision: bf16
checkpoint:
  every: 500
  keep: null
