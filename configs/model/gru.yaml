# Stacked GRU layers.
defaults:
  - /types/Recurrent@_here_
  - _self_

cell: gru
