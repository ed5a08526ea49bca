"""What a worker writes down and reads back: checkpoints, the model and predictions."""
