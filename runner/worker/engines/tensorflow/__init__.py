"""Real steps under TensorFlow, one at a time or in bursts. Their trials are in `macml.callbacks.comparing`."""
