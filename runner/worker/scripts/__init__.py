"""Guards the Keras calls of code that was not written for us: a script, or a function from a notebook."""
