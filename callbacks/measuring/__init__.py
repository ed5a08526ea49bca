"""Readings of the process and the machine, which the detectors judge."""
