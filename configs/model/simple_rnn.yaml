# Stacked SimpleRNN layers.
defaults:
  - /types/Recurrent@_here_
  - _self_

cell: simple_rnn
