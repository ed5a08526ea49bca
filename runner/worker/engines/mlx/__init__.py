"""Steps under another back end of Keras, in a child process. Only `mlx_adapter.py` is particular to MLX."""
