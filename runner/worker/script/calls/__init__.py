"""Guards the steps of code that was not written for us, while Keras or that code keeps its own loop."""
