"""Supervised Keras training."""
