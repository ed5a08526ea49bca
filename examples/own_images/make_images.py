"""Writes scikit-learn's handwritten digits as `pictures/CLASS/N.png`, the layout that `data=images` reads."""

from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

digits = load_digits()
for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    folder = Path("pictures") / NAMES[label]
    folder.mkdir(parents=True, exist_ok=True)
    Image.fromarray((pixels * 255 / 16).astype("uint8")).save(folder / f"{number}.png")
print(f"Wrote {len(digits.images):,} images to pictures/.")
