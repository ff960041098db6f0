# Train a preset of a fixed size from scratch. `treadle pretrain` takes this recipe when it is given such a model.preset.
#   treadle pretrain model.preset=tiny data.train=plays.txt output=runs/plays
model:
  preset: tiny
optim:
  name: muon
  lr: 5e-3
  warmup_ratio: 0.03
  schedule: wsd
  weight_decay: 0.5  # for a few megabytes of text and a short run; lower it for a long one
train:
  steps: 1100
  global_batch: 16
