# @package _global_
# CIFAR-10, downloaded once or read from data.root.
defaults:
  - /types/Published@data
  - _self_
  - override /model: resnet

data:
  _target_: macml.runner.data.cifar.load
  name: cifar10
  crop_padding: 4
  flip: true
