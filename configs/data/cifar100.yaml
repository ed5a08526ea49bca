# @package _global_
# CIFAR-100, downloaded once or read from data.root.
defaults:
  - /types/Published@data
  - _self_
  - override /model: resnet

data:
  _target_: macml.runner.data.cifar.load
  name: cifar100
  crop_padding: 4
  flip: true
