"""Writes scikit-learn's handwritten digits as two tasks: many images of 0 to 4, and a few of 5 to 9."""

from pathlib import Path

from PIL import Image
from sklearn.datasets import load_digits

digits = load_digits()
for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
    if label < 5 or number < 600:
        folder = Path("many" if label < 5 else "few", str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype("uint8")).save(folder / f"{number}.png")
