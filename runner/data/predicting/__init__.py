"""From a prediction's input to batches, and from the model's outputs to rows."""
