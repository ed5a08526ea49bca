"""One module for each kind of job. Its `run(arguments, guard)` does the work."""
