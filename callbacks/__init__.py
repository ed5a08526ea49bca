"""Keras callbacks that watch a device."""
