# Train a model and its tokenizer from scratch, sized for the data and for train.flops: by default, minutes of work.
#   treadle pretrain data.train=plays.txt output=runs/plays
model:
  preset: auto
optim:
  name: muon
  warmup_ratio: 0.03
  schedule: wsd
  decay_ratio: 1.0
