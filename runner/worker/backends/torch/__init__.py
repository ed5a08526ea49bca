"""Keras on PyTorch's MPS device behind the guard's contract. It is checked op by op, and nothing is rewritten."""
