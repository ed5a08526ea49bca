# @package _global_
# A frozen ImageNet EfficientNetV2 behind random augmentation layers, on your images: data.root=DIR.
defaults:
  - override /data: images
  - override /model: application

data:
  size: [224, 224]
model:
  name: EfficientNetV2S
  augment: true
  dropout: 0.2
train:
  epochs: 5
  keep: best
