"""What stands at every step, whoever drives it: the pulse, the clock, the checks, checkpoints and the stop."""
