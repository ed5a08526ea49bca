# @package _global_
# A folder or archive of images, with one folder a class or a table of data.labels: data.root=DIR.
defaults:
  - /types/Images@data
  - _self_
  - override /model: cnn
