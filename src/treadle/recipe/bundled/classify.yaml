# Train a classifier that gives a text or chat one label, several labels or a number, with LoRA.
#   treadle classify model.path=HuggingFaceTB/SmolLM2-135M data.train=tickets.csv output=runs/tickets
data:
  min_valid: 100
classify:
  kind: auto
lora:
  r: 16
  alpha: 32
  lr_by_width: true
optim:
  lr: 1e-4
  warmup_ratio: 0.1
  betas: [0.9, 0.999]
train:
  epochs: 3
eval:
  at_start: true
