# An MLP, an LSTM or a CNN, by the rank of the input.
defaults:
  - /types/Model@_here_
  - _self_

_target_: macml.runner.models.auto.build
