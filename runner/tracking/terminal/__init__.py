"""What the terminal shows while a run or a sweep goes, and when it has ended."""
