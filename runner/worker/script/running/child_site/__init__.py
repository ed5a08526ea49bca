"""What a script's child processes find first on their path."""
