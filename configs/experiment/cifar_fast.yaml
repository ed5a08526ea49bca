# @package _global_
# CIFAR-10 in a few epochs. docs/performance.md has its accuracy and time.
defaults:
  - override /data: cifar10
  - override /model: whitened_cnn
  - override /optimizer: sgd
  - override /schedule: cosine

data:
  crop_padding: 2
model:
  filters: [40, 128, 256]
  activation: gelu
optimizer:
  learning_rate: 0.2
  momentum: 0.85
  nesterov: true
schedule:
  warmup: 0.15
loss:
  label_smoothing: 0.2
train:
  epochs: 12
  batch_size: 128
