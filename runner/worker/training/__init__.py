"""A config job: assembling its model, our own loops, and scoring."""
