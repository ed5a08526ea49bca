"""What is on disk and on the pipe. No other folder spells the name of a stored file."""
