"""Hydra configs and their types."""
