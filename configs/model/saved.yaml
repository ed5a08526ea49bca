# An earlier run, or a .keras or .h5 file, to train further: model.path=RUN_DIR.
defaults:
  - /types/Saved@_here_
  - _self_
