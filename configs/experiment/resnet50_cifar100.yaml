# @package _global_
# Apple's script for checking tensorflow-metal: ResNet50 from scratch on CIFAR-100, with Adam.
defaults:
  - override /data: cifar100
  - override /model: application

data:
  crop_padding: 0
  flip: false
model:
  name: ResNet50
  weights: null
train:
  epochs: 5
  batch_size: 64
