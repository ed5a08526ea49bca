"""The doctor's probes, and its races."""
