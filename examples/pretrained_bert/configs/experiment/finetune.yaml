# @package _global_
defaults:
  - override /data: text
  - override /model: custom
  - override /optimizer: adamw
  - override /schedule: cosine

data:
  vocabulary: ${model.folder}/vocab.txt
  length: 64
model:
  _target_: bert.build
  folder: pretrained
optimizer:
  learning_rate: 5e-5
  weight_decay: 0.01
  global_clipnorm: 1.0
train:
  epochs: 3
  batch_size: 16
  keep: best
