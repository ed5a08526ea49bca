"""From overrides or the user's code to a checked `Job`."""
