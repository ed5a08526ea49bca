"""What computes a step: one folder for each engine, over the contract in `macml.callbacks`."""
