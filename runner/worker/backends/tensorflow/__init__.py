"""The TensorFlow back end. The trials of its graphs and ops are in `macml.callbacks.comparing`."""
