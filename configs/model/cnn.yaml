# A small convolutional network.
defaults:
  - /types/Cnn@_here_
  - _self_
