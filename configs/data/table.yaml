# @package _global_
# A CSV, TSV or Parquet table: data.path=FILE data.target=COLUMN.
defaults:
  - /types/Table@data
  - _self_
  - override /model: mlp
