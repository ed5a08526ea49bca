# @package _global_
# Stage 2: every layer learns, at a small rate.
defaults:
  - override /data: images
  - override /model: saved

data:
  root: few
model:
  path: head
  trainable: true
optimizer:
  learning_rate: 3e-4
