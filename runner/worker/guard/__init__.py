"""Decides when to check and when to save. It imports no TensorFlow and no PyTorch: a back end knows how."""
