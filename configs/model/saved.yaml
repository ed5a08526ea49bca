# A .keras or .h5 file to train further: model.path=FILE.
defaults:
  - /types/Saved@_here_
  - _self_
