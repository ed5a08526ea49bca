"""Sixteen fits of the default model on digits, in one process that logs nothing."""

from data import samples

for seed in range(16):
    parts = samples.assembled(f"seed={seed}")
    parts.model.fit(parts.train.dataset(0), validation_data=parts.validation.dataset(0), epochs=10, verbose=0)
print("{}")
