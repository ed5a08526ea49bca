# A temporal convolutional network (Bai et al. 2018).
defaults:
  - /types/Tcn@_here_
  - _self_
