"""Every decision, as pure functions over tables. No I/O."""
