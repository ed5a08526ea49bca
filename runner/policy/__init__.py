"""Log signatures, plans and the ladder. Pure: no I/O."""
