# Go on pretraining a trained model on more text. `treadle pretrain` takes this recipe when it is given a model.path.
#   treadle pretrain model.path=HuggingFaceTB/SmolLM2-135M data.train=plays.txt output=runs/plays
optim:
  lr: 3e-5
  warmup_ratio: 0.03
  schedule: wsd
train:
  epochs: 1
