"""Runs a script, a module or a notebook as `python` would, in a process that stays its own."""
