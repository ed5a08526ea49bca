"""An image file to the pixels that a model takes."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .messages import BadInput

BROKEN = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
Shape = tuple[int, int, int]
Picture = str | Path | bytes | Image.Image


def pixels(image: Image.Image, shape: Shape) -> np.ndarray:
    """Return an image as a uint8 array: upright, on white where it is transparent, and stretched to `shape`."""
    height, width, channels = shape
    image.draft(None, (2 * max(height, width),) * 2)  # A JPEG decodes much faster at a fraction of its size.
    if image.getexif():
        image = ImageOps.exif_transpose(image) or image
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) // 257).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB").resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def decode(picture: Picture, shape: Shape) -> np.ndarray:
    """Return the pixels, at `shape`, of a path, the bytes of a file or an open image. Raise BadInput if it is broken."""
    if isinstance(picture, Image.Image):
        return pixels(picture.copy(), shape)
    file = io.BytesIO(picture) if isinstance(picture, bytes) else str(picture)
    try:
        with Image.open(file) as image:
            return pixels(image, shape)
    except BROKEN as error:
        name = "The input" if isinstance(picture, bytes) else picture
        raise BadInput(
            f"{name} cannot be read as an image ({str(error).split(' ' + repr(file))[0]})."
        ) from None


def decode_batch(pictures: Sequence[Picture], shape: Sequence[int]) -> np.ndarray:
    """Decode images into one array of floats from 0 to 1."""
    height, width, channels = shape
    return np.stack([decode(each, (height, width, channels)) for each in pictures]).astype(np.float32) / 255
