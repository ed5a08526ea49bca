"""What makes a worker quick. None of it changes the maths."""
