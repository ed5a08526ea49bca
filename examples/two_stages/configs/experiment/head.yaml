# @package _global_
# Stage 1: a new head for the new classes, over a frozen base.
defaults:
  - override /data: images
  - override /model: saved

data:
  root: few
model:
  path: base
  new_head: true
  trainable: false
optimizer:
  learning_rate: 1e-2
