# @package _global_
# A small CNN on Fashion-MNIST, or on MNIST with data=mnist.
defaults:
  - override /data: fashion_mnist
  - override /model: cnn

train:
  epochs: 5
  batch_size: 128
