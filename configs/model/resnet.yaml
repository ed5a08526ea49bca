# The CIFAR ResNet of He et al. 2015. Its depth is 6n + 2.
defaults:
  - /types/Resnet@_here_
  - _self_
