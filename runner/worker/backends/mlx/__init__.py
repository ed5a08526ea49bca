"""Steps under Keras's MLX back end, in a child process."""
