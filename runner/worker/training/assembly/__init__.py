"""From a config to a compiled model and its data."""
