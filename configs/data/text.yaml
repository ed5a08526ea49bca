# @package _global_
# A table with a column of text, or a folder of .txt files a class: data.path=PATH.
defaults:
  - /types/Text@data
  - _self_
  - override /model: transformer
