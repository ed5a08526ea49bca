"""Which weights a training ends on, and how good they are."""
