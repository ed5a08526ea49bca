# Multiplies the rate by `factor` at each fraction of the run in `at`.
defaults:
  - /types/Piecewise@_here_
  - _self_
