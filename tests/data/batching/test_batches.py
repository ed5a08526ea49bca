import itertools

import numpy as np
import pytest
from data.samples import noise

from macml.runner.data.batching.array_batches import ArrayBatches
from macml.runner.data.disk.array_files import MappedArray
from macml.runner.data.images import pad_crop_flip
from macml.runner.errors import BadInput

pytestmark = [pytest.mark.tensorflow, pytest.mark.legacy]


def labels(batches, epoch, start=0):
    return [batch[1].numpy().tolist() for batch in batches.dataset(epoch, start)]


def as_batches(*arguments, **keywords):
    from macml.runner.data.batching.foreign import as_batches

    return as_batches(*arguments, **keywords)


def test_a_batch_depends_only_on_seed_epoch_and_index(tmp_path):
    pixels = noise(21, 6, 6, 3)
    np.save(tmp_path / "x.npy", pixels)

    def epoch(number, start=0, seed=0, x=pixels):
        augment = (pad_crop_flip(2, flip=True),)
        batches = ArrayBatches(
            (x, np.arange(21)), np.arange(21), 4, seed=seed, shuffle=True, transforms=augment
        )
        assert int(batches.dataset(number, start).cardinality()) == 6 - start
        return [(x.numpy().tobytes(), y.numpy().tolist()) for x, y in batches.dataset(number, start)]

    whole = epoch(3)
    assert sorted(label for _, y in whole for label in y) == list(range(21))
    assert epoch(3, start=2) == whole[2:]
    assert epoch(3, x=MappedArray(np.load(tmp_path / "x.npy", mmap_mode="r"))) == whole
    assert epoch(4) != whole != epoch(3, seed=1)


def test_augmentation_gives_every_shift_and_flip_and_nothing_else():
    image = noise(4, 4, 1)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)])
    crops = [padded[y : y + 4, x : x + 4][:, ::way] for y in range(3) for x in range(3) for way in (1, -1)]
    batches = ArrayBatches((image[None],), np.zeros(400, int), 400, transforms=(pad_crop_flip(1, flip=True),))
    assert {each.tobytes() for each in batches.sample(1)[0][0]} == {crop.tobytes() for crop in crops}


def test_arrays_are_taken_as_keras_takes_them():
    import pandas as pd

    x = {"a": pd.DataFrame(np.ones((5, 2))), "b": [np.zeros((5, 1)), np.zeros(5)]}
    batches = as_batches(x, [0, 1, 2, 3, 4], np.ones(5), batch_size=2, shuffle=False)
    assert batches.exact and labels(batches, 0) == [[0, 1], [2, 3], [4]]
    assert batches.sample(1)[0][0]["a"].dtype == np.float32
    with pytest.raises(BadInput, match=r"They hold \[5, 4\]"):
        as_batches(np.ones(5), np.ones(4))


def counting():
    for number in itertools.count():
        yield np.ones((1, 1 + number % 3, 2)), np.array([number])


def test_an_endless_generator_goes_on_across_epochs_and_resumes_by_skipping():
    batches = as_batches(counting(), steps=3)
    assert batches.varying_shapes and not batches.exact
    assert len(batches.sample(2)) == 2
    assert labels(batches, 0) + labels(batches, 1) == [[number] for number in range(6)]
    assert labels(as_batches(counting(), steps=3), 4, start=1) == [[13], [14]]


def test_a_generators_own_error_is_kept():
    import tensorflow as tf

    def failing():
        yield from itertools.islice(counting(), 10)
        raise KeyError("mine")

    batches = as_batches(failing)
    with pytest.raises(tf.errors.OpError):
        labels(batches, 0)
    assert isinstance(batches.failure, KeyError)


def test_a_look_at_a_dataset_leaves_its_epochs_alone():
    import tensorflow as tf

    def shuffled():
        return as_batches(tf.data.Dataset.range(12).map(lambda n: (n, n)).shuffle(12, seed=1).batch(4))

    seen, unseen = shuffled(), shuffled()
    assert (len(seen.sample(2)), seen.steps, seen.batch_size) == (2, 3, 4)
    assert labels(seen, 0, start=1) == labels(unseen, 0)[1:]
    endless = tf.data.Dataset.range(3).map(lambda n: (n, n)).batch(1).repeat()
    assert labels(as_batches(endless, steps=2), 1) == [[2], [0]]
    with pytest.raises(BadInput, match="repeats for ever"):
        as_batches(endless)


def test_a_sequence_is_shuffled_and_told_of_each_epochs_end():
    import keras

    class Numbers(keras.utils.Sequence):
        ended = 0

        def __len__(self):
            return 6

        def __getitem__(self, index):
            return np.ones((1, 2)), np.array([100 * self.ended + index])

        def on_epoch_end(self):
            self.ended += 1

    batches = as_batches(Numbers())
    first, second = labels(batches, 0), labels(batches, 1)
    assert first != sorted(first) == [[number] for number in range(6)]
    assert sorted(second) == [[100 + number] for number in range(6)]
    assert labels(as_batches(Numbers()), 1, start=2) == second[2:]
