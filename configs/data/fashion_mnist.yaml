# @package _global_
# Fashion-MNIST, from data.root, Debian's dataset-fashion-mnist or a download.
defaults:
  - /types/Published@data
  - _self_
  - override /model: cnn

data:
  _target_: macml.runner.data.mnist.load
  name: fashion_mnist
