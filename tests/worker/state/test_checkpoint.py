import numpy as np
import pytest

from macml.runner.records import checkpoint_files
from macml.runner.worker.state import checkpoint
from macml.runner.worker.state.checkpoint import Checkpoint, Interval


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:2000] + b"x" + data[2001:]],
    ids=["empty", "torn", "one byte"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, damage):
    for step in (10, 20):
        checkpoint.save(Checkpoint({"step": step}, {"model/0": np.full(1000, step)}), tmp_path, 0, step)
    newest = checkpoint_files.path_of(tmp_path, 0, 20)
    newest.write_bytes(damage(newest.read_bytes()))
    said = []
    loaded = checkpoint.load_latest(tmp_path, 0, said.append)
    assert (loaded.record["step"], loaded.arrays["model/0"][0]) == (10, 10)
    assert "step 20 is damaged" in said[0].text


def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch):
    def fill_up(path, **arrays):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    checkpoint.save(Checkpoint({"whole": True}, {}), tmp_path, 0, 10)
    monkeypatch.setattr(np, "savez", fill_up)
    with pytest.raises(OSError, match="No space"):
        checkpoint.save(Checkpoint({}, {}), tmp_path, 0, 10)
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1
    assert checkpoint.load_latest(tmp_path, 0, print).record["whole"]


def saves_in_an_hour(cost, **settings):
    interval, saves = Interval(size_bytes=0, now=0.0, **settings), 0
    while interval.due_at < 3600:
        interval.saved(interval.due_at + cost, cost)
        saves += 1
    return saves


@pytest.mark.parametrize("cost", [0.002, 0.1, 2.0])
@pytest.mark.parametrize(("often", "share"), [(False, 0.01), (True, 0.02)])
def test_saving_keeps_to_its_share_of_the_time_and_comes_sooner_after_a_fault(cost, often, share):
    healthy, troubled = (
        saves_in_an_hour(cost, every_seconds=None, after_fault=fault, often=often) for fault in (False, True)
    )
    assert healthy < troubled < 3600 * share / cost


def test_an_explicit_interval_holds():
    assert saves_in_an_hour(1.0, every_seconds=9, after_fault=True) == 360
