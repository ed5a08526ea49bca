"""Numbers in, verdict out. No Keras here."""
