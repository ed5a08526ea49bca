"""Processes and time: attempts and the watchdog. Never imports TensorFlow."""
