# Learns small images in a few epochs, after airbench.
defaults:
  - /types/WhitenedCnn@_here_
  - _self_
