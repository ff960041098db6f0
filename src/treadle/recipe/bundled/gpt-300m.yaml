# A GPT of about 300M parameters from scratch, with its own BPE.
#   treadle train gpt-300m --data book.txt
# --tiny makes it a trial. With no --data, it trains on Python's own help text.
model:
  preset: gpt-300m
tokenizer:
  keep_size: true
data:
  train: builtin:python-help
optim:
  lr: 3e-4
  min_lr: 3e-5
  warmup_ratio: 0.02
  weight_decay: 0.1
train:
  steps: 10000
  micro_batch: 8
  accumulation: 1
eval:
  every: 500
checkpoint:
  every: 1000
