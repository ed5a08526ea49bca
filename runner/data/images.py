"""Image classification: from class folders, and the last stage of every other source of images."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from macml.configs.data_types import Images, Published
from macml.runner.codec.pictures import BROKEN
from macml.runner.data.batching.array_batches import Transform, batches_of_parts
from macml.runner.data.batching.batches import Batch
from macml.runner.data.disk import image_files
from macml.runner.data.disk.class_folders import Listing, list_classes
from macml.runner.data.sampling import evenly_spaced
from macml.runner.data.source import Data, Request, fingerprint, statistics
from macml.runner.data.splits import Population, Split, split
from macml.runner.errors import BadInput
from macml.runner.records.notices import tell

if TYPE_CHECKING:
    import tensorflow as tf

LARGEST_NATIVE_SIDE = 256
DEFAULT_SIDE = 128


@dataclass(frozen=True)
class Pictures:
    """A labelled set of images, split but not yet batched."""

    pixels: Any
    """A column of uint8, as (image, height, width, channel)."""
    labels: np.ndarray
    classes: list[str]
    parts: Split
    digest: str
    paths: list[str] | None = None


def load(config: Images, request: Request) -> Data:
    """Load images from class folders or with a table of labels, and split them into batches."""
    root = Path(config.root)
    listing = None
    if config.labels:
        from macml.runner.data.tabular.image_labels import list_labelled  # Which imports pandas.

        listing = list_labelled(root, Path(config.labels), config.target)
    pictures = read_folder(
        root, config, config.size, config.channels, config.skip_broken, config.cache_limit_gb, listing
    )
    return as_data(root.name, pictures, config, request)


def read_folder(
    root: Path,
    config: Images | Published,
    size: list[int] | None,
    channels: int,
    skip_broken: bool = False,
    cache_limit_gb: float = 8,
    listing: Listing | None = None,
) -> Pictures:
    """Decode the images under `root` to one size, and return them with their classes and their split.

    Broken files are an error unless `skip_broken`. Images that `data.limit` leaves out are not decoded.
    """
    listing = listing or list_classes(root, image_files.SUFFIXES, "images")
    if size is not None and len(size) != 2:
        raise BadInput(f"data.size must be a height and a width, as in 'data.size=[128,128]', not {size}.")
    height, width = size or _native_size(listing.paths)
    paths = listing.paths
    labels = listing.labels
    parts = None
    # Which files are broken decides the split, and before format 4 the fingerprint was of every image.
    if config.limit is not None and not skip_broken and config.format >= 4:
        used, parts = _renumber(split_rows(listing.rows, labels, config))
        paths = [paths[row] for row in used]
        labels = labels[used]
    pixels, broken, digest = image_files.decode_with_cache(
        paths, (height, width, channels), cache_limit_gb * 2**30
    )
    if broken:
        named = "\n".join(list(broken.values())[:10])
        if not skip_broken:
            raise BadInput(
                f"{named}\nBroken images: {len(broken):,}. Replace them, or set data.skip_broken=true."
            )
        tell(f"{named}\nBroken images left out: {len(broken):,}.")
    if parts is None:
        whole = {part: own[~np.isin(own, list(broken))] for part, own in listing.rows.items()}
        parts = split_rows(whole, labels, config)
    return Pictures(pixels, labels, listing.classes, parts, digest, paths)


def split_rows(source_rows: dict[str, np.ndarray], labels: np.ndarray, config: Images | Published) -> Split:
    """Return the rows that train, validate and test, given the source's own `train` part and any others."""
    rows = dict(source_rows)
    if isinstance(config, Published) and config.validation is None and not config.folds and "test" in rows:
        rows.setdefault("validation", rows.pop("test"))  # As the papers do.
    pool = rows.pop("train")
    chosen = split(Population(len(pool), labels=labels[pool]), config, given=rows)
    validation = pool[chosen.validation] if len(chosen.validation) else rows.get("validation", pool[:0])
    test = pool[chosen.test] if len(chosen.test) else rows.get("test", pool[:0])
    return Split(pool[chosen.train], validation, test)


def _renumber(parts: Split) -> tuple[np.ndarray, Split]:
    """Return the rows that a split uses, and the same split with each row numbered by its place among those."""
    each = (parts.train, parts.validation, parts.test)
    used = np.unique(np.concatenate(each))
    return used, Split(*(np.searchsorted(used, rows) for rows in each))


def _native_size(paths: list[str]) -> tuple[int, int]:
    """Return the height and width that a sample of the images share if they are small, or else the default size."""
    sizes = set()
    for row in evenly_spaced(len(paths), 200):
        try:
            with Image.open(paths[row]) as image:
                turned = image.getexif().get(0x0112, 1) > 4
                sizes.add(image.size if turned else image.size[::-1])
        except BROKEN:
            continue  # Decoding names it.
    if len(sizes) == 1:
        height, width = sizes.pop()
        if max(height, width) <= LARGEST_NATIVE_SIDE:
            return height, width
    tell(
        f"Resizing the images to {DEFAULT_SIDE}x{DEFAULT_SIDE}. Set 'data.size=[HEIGHT,WIDTH]' to change that."
    )
    return DEFAULT_SIDE, DEFAULT_SIDE


def as_data(name: str, pictures: Pictures, config: Images | Published, request: Request) -> Data:
    """Cut labelled images into training, validation and test batches, scaled to 0 to 1 and augmented as configured."""
    columns = (pictures.pixels, pictures.labels)
    parts = pictures.parts
    augment = (pad_crop_flip(config.crop_padding, config.flip),) if config.crop_padding or config.flip else ()
    train, validation, test = batches_of_parts(columns, parts, request, None, (to_unit_range,), augment)
    return Data(
        name,
        train,
        validation,
        test,
        fingerprint=pictures.digest + fingerprint(pictures.labels),
        description={"kind": "images", "task": "classification", "classes": pictures.classes},
        num_outputs=len(pictures.classes),
        train_targets=pictures.labels[parts.train],
        facts={"statistics": statistics(pictures.pixels, parts.train, scale=1 / 255)},
        ids=pictures.paths,
    )


def to_unit_range(batch: Batch, seed: tf.Tensor) -> Batch:
    """Scale a batch's images from bytes to floats between 0 and 1."""
    import tensorflow as tf

    return (tf.cast(batch[0], tf.float32) / 255, *batch[1:])


def pad_crop_flip(padding: int, flip: bool) -> Transform:
    """Return a transform that shifts each image by up to `padding` pixels and, with `flip`, mirrors half of them."""

    def augment(batch: Batch, seed: tf.Tensor) -> Batch:
        """Shift and mirror a batch's images at random, with two gathers for the whole batch."""
        import tensorflow as tf

        images = batch[0]
        height, width = images.shape[1:3]
        span = 2 * padding + 1
        draws = tf.random.stateless_uniform([3, tf.shape(images)[0], 1], seed, 0, 2 * span, tf.int32)
        rows = draws[0] % span + tf.range(height)
        columns = draws[1] % span + tf.range(width)
        if flip:
            columns = tf.where(draws[2] < span, columns[:, ::-1], columns)
        padded = tf.pad(images, [[0, 0], [padding, padding], [padding, padding], [0, 0]])
        moved = tf.gather(tf.gather(padded, rows, axis=1, batch_dims=1), columns, axis=2, batch_dims=1)
        return (tf.ensure_shape(moved, images.shape), *batch[1:])

    return augment
