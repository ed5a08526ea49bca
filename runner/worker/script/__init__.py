"""The user's own code: running it, guarding and replaying its calls, and its files."""
