# Train a reward model on pairs of a chosen and a rejected reply, with LoRA.
#   treadle reward model.path=HuggingFaceTB/SmolLM2-135M-Instruct data.train=pairs.jsonl output=runs/reward
data:
  min_valid: 100
reward:
  center: 0
lora:
  r: 16
  alpha: 32
  lr_by_width: true
optim:
  lr: 1e-4
  warmup_ratio: 0.1
  betas: [0.9, 0.999]
train:
  epochs: 1
eval:
  at_start: true
