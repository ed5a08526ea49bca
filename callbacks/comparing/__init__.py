"""Runs one computation on the GPU and on the CPU."""
