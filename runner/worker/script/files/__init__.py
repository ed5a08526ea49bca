"""Hears which files a script changes, and writes the undo log by which the supervisor puts them back."""
