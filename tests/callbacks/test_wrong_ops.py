import random

import pytest

pytestmark = pytest.mark.tensorflow

OPS = [f"Op{number:02}" for number in range(40)]


def search(wrong, suspects=()):
    """What is found when exactly these ops are wrong, and how many graphs that takes."""
    from macml.callbacks.comparing.wrong_ops import find_wrong_ops

    tried = []
    found = find_wrong_ops(list(suspects), OPS, lambda moved: tried.append(moved) or set(wrong) <= moved)
    return found, len(tried)


@pytest.mark.parametrize("seed", range(20))
def test_every_wrong_op_is_found_and_no_other(seed):
    chance = random.Random(seed)
    wrong = sorted(chance.sample(OPS, chance.randint(1, 6)))
    found, graphs = search(wrong, suspects=chance.sample(OPS, 5))
    assert list(found) == wrong and graphs <= 3 + 7 * len(wrong)


def test_a_suspect_is_found_in_a_few_graphs():
    assert search(["Op07"], suspects=OPS[4:12]) == (("Op07",), 6)


@pytest.mark.parametrize("wrong", [[], ["ResourceGather"], OPS[:7]], ids=["passed", "immovable", "too many"])
def test_no_op_is_named_unless_moving_a_few_is_the_cure(wrong):
    assert search(wrong)[0] == ()
