# Decays smoothly to `final` times the rate.
defaults:
  - /types/Exponential@_here_
  - _self_
