# A small BERT-style encoder, trained from scratch.
defaults:
  - /types/Transformer@_here_
  - _self_
