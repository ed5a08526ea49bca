"""Attempts, the watchdog and the run folder. Never imports TensorFlow."""
