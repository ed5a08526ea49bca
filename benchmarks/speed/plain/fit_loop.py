"""Sixteen fits on digits, of the default model or of one that the arguments name, in one process that logs nothing."""

import sys

from data import samples

for seed in range(16):
    parts = samples.assembled(f"seed={seed}", *sys.argv[1:])
    parts.model.fit(parts.train.dataset(0), validation_data=parts.validation.dataset(0), epochs=10, verbose=0)
print("{}")
