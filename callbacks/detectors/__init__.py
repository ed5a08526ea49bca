"""Numbers in, finding out. No Keras here."""
