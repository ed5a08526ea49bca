import os
import pickle
import shutil

import numpy as np
import pytest
from data.samples import REQUEST, cifar_records, noise, write_cifar, write_images, write_mnist
from PIL import Image

from macml.configs.data_types import Images, Published
from macml.runner.data import cifar, images, mnist
from macml.runner.data.disk import image_files
from macml.runner.errors import BadInput


def load(root, **keys):
    return images.load(Images(root=str(root), **keys), REQUEST)


def test_what_finder_leaves_behind_changes_nothing(tmp_path):
    root = write_images(tmp_path / "pets")
    clean = load(root).fingerprint
    (root / "__MACOSX" / "cat").mkdir(parents=True)
    for stray in (".DS_Store", "cat/._0.png", "cat/Thumbs.db", "__MACOSX/cat/0.png"):
        (root / stray).write_bytes(b"\0\5\26\7")
    (root / "dog" / "0.png").rename(root / "dog" / "0.PNG")
    assert load(root).fingerprint == clean
    assert load(shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "pets")).fingerprint == clean


def test_odd_images_decode_as_they_look(tmp_path):
    upright, exif = noise(4, 6, 3), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "turned.png", exif=exif)
    Image.new("L", (6, 4), 90).save(tmp_path / "grey.png")
    Image.new("RGBA", (6, 4), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((4, 6), 90 * 257, np.uint16)).save(tmp_path / "deep.png")
    for name, expected in {"turned": upright, "grey": 90, "clear": 255, "deep": 90}.items():
        np.testing.assert_array_equal(image_files.decode(str(tmp_path / f"{name}.png"), (4, 6, 3)), expected)


def test_a_broken_image_is_named_or_skipped(tmp_path):
    broken = write_images(tmp_path) / "dog" / "3.png"
    broken.write_bytes(broken.read_bytes()[:100])
    with pytest.raises(BadInput, match=r"dog/3\.png cannot be read"):
        load(tmp_path)
    data = load(tmp_path, skip_broken=True)
    assert data.train.examples + data.validation.examples == 11


def test_a_folder_too_large_to_cache_gives_the_same_pixels(tmp_path, monkeypatch):
    root = write_images(tmp_path / "pets")
    cached = load(root)
    monkeypatch.setenv("MACML_HOME", str(tmp_path / "other"))
    streamed = load(root, cache_limit_gb=0)
    assert isinstance(streamed.train.columns[0], image_files.ImageFiles)
    np.testing.assert_array_equal(streamed.train.columns[0][np.arange(12)], cached.train.columns[0])


def test_the_fingerprint_follows_the_content_and_not_the_clock(tmp_path):
    first = load(write_images(tmp_path)).fingerprint
    os.utime(tmp_path / "cat" / "0.png", (1, 1))
    assert load(tmp_path).fingerprint == first
    Image.new("RGB", (16, 16)).save(tmp_path / "cat" / "0.png")
    assert load(tmp_path).fingerprint != first


@pytest.mark.parametrize("keys", [{}, {"test": 0.2}, {"folds": 3, "fold": 1}])
def test_a_limit_opens_only_the_images_in_use_and_gives_the_batches_of_a_whole_reading(tmp_path, keys):
    def content(data):
        parts = filter(None, (data.train, data.validation, data.test))
        return [
            ([data.ids[row] for row in part.order(1)], part.columns[0][part.order(1)].tolist())
            for part in parts
        ]

    write_images(tmp_path, each=20)
    whole = load(tmp_path, limit=5, format=1, **keys)
    assert whole.fingerprint == load(tmp_path).fingerprint  # What a run of an earlier release has stored.
    used = {path for paths, _ in content(whole) for path in paths}
    for path in set(whole.ids) - used:
        os.truncate(path, 10)
    limited = load(tmp_path, limit=5, **keys)
    assert len(used) < 40 and content(limited) == content(whole)
    assert limited.facts == whole.facts
    assert limited.train_targets.tolist() == whole.train_targets.tolist()


def test_a_test_folder_stays_a_test(tmp_path):
    write_images(tmp_path / "train", each=10)
    write_images(tmp_path / "test", each=2)
    data = load(tmp_path)
    assert (data.train.examples, data.validation.examples, data.test.examples) == (16, 4, 4)
    write_images(tmp_path / "val", classes=["cats"])
    with pytest.raises(BadInput, match="Did you mean cat"):
        load(tmp_path)


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar_is_read_from_its_official_archive(classes, tmp_path):
    write_cifar(tmp_path, classes)
    data = cifar.load(Published(name=f"cifar{classes}", root=str(tmp_path)), REQUEST)
    pixels, labels = data.train.columns
    assert pixels[3, 1, 2].tolist() == cifar_records(10, classes)[3, -3072:][34::1024].tolist()
    assert data.description["classes"][labels[7]] == "thing7"
    assert (data.validation.examples, data.test) == (10, None)


def test_a_cifar_pickle_may_hold_arrays_and_nothing_else(tmp_path):
    config = Published(name="cifar100", root=str(tmp_path))
    for name in ("train", "test"):
        (tmp_path / name).write_bytes(
            pickle.dumps({b"data": noise(2, 3072), b"fine_labels": [4, 2]}, protocol=4)
        )
    assert cifar.read(config).labels.tolist() == [4, 2, 4, 2]
    (tmp_path / "train").write_bytes(pickle.dumps(print))
    with pytest.raises(BadInput, match=r"asks for builtins\.print"):
        cifar.read(config)


def test_other_images_are_not_taken_for_cifar(tmp_path):
    with pytest.raises(BadInput, match="has 2 classes"):
        cifar.read(Published(name="cifar10", root=str(write_images(tmp_path))))


def test_mnist_is_read_from_idx_files(tmp_path):
    data = mnist.load(Published(name="fashion_mnist", root=str(write_mnist(tmp_path))), REQUEST)
    np.testing.assert_array_equal(data.train.columns[0][data.train.rows][..., 0], noise(30, 28, 28))
    assert data.validation.examples == 10
