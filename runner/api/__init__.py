"""What `macml.runner` offers to Python programs. A crash ends a worker, and never the caller."""
