"""What each remedy does to TensorFlow and Keras."""
