"""Arrays and streams as `Batches`, the one shape in which data reaches a loop."""
