# Calibrate a float model to 1.58-bit weights, and train it with the original as its teacher.
#   treadle ternarize model.path=runs/plays/final data.train=plays.txt output=runs/plays-ternary
ternary:
  norm: none
  calibration_tokens: auto
  own_text: auto
  keep_float: auto
distill:
  weight: 0.8
optim:
  name: muon
  lr: 1e-3
  warmup_ratio: 0.03
  schedule: wsd
train:
  epochs: 1
