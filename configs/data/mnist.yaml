# @package _global_
# MNIST, downloaded once or read from data.root.
defaults:
  - /types/Published@data
  - _self_
  - override /model: cnn

data:
  _target_: macml.runner.data.mnist.load
  name: mnist
