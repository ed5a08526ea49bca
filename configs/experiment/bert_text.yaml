# @package _global_
# A small BERT-style classifier, from scratch, on your text: data.path=FILE data.target=COLUMN.
defaults:
  - override /data: text
  - override /model: transformer
  - override /optimizer: adamw
  - override /schedule: cosine

optimizer:
  weight_decay: 0.01
  global_clipnorm: 1.0
train:
  epochs: 5
  keep: best
