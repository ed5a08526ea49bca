# Any keras.applications model under a new head: model.name=ResNet50.
defaults:
  - /types/Application@_here_
  - _self_
