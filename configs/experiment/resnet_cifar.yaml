# @package _global_
# ResNet-20 on CIFAR-10, or on CIFAR-100 with data=cifar100. The schedule scales with train.epochs.
defaults:
  - override /data: cifar10
  - override /model: resnet
  - override /optimizer: sgd
  - override /schedule: cosine

optimizer:
  learning_rate: 0.2
  momentum: 0.9
  nesterov: true
schedule:
  warmup: 0.2
train:
  epochs: 30
  batch_size: 128
