"""What the guard compares, saves and vouches for, over engines that fail on request."""

import numpy as np
import pytest
from worker.guard.fake_backend import LinearEngine, make_guard, register

from macml.callbacks import events as e
from macml.callbacks.engine import CannotCompare
from macml.runner.records.protocol import Activity
from macml.runner.worker.guard.steps import Steps
from macml.runner.worker.link import Stop
from macml.runner.worker.state.checkpoint import Checkpoint

EPOCHS, ROWS = 10, [4] * 9 + [3]


def train(guard, before_step=lambda epoch, batch: None, validation=None, engine=None):
    """Ten epochs with a short last batch. Batch -1 stands for the validation."""
    started = e.FitStarted(0, 0, EPOCHS * len(ROWS), EPOCHS, len(ROWS), 4)
    steps = Steps(guard, started, capture=lambda: Checkpoint({"kept": True}, {"model/0": np.zeros(1)}))
    for epoch in range(EPOCHS):
        steps.begin_epoch(epoch)
        for batch, rows in enumerate(ROWS):
            before_step(epoch, batch)
            steps.run_counted_step(lambda rows=rows: register(guard, engine, rows), Activity.STEP)
            steps.count_steps({"loss": 1.0})
            steps.maybe_check_and_save(1.0)
            with (
                guard.checks.checking_scope()
            ):  # This waits for a sample, so that no test depends on its pace.
                pass
        if validation is not None:
            before_step(epoch, -1)
            steps.run_step(lambda: register(guard, validation), Activity.STEP)
            steps.after_eval_step()
    before_step(EPOCHS, 0)
    steps.finish()
    return guard.link


def raising(error):
    def spoil(batch):
        raise error

    return spoil


def test_a_sound_engine_is_verified_with_samples_a_twentieth_of_the_run_apart(tmp_path):
    link = train(make_guard(tmp_path), engine=(engine := LinearEngine()))
    assert (link.faults, link.trust.verified, link.trust.start) == ([], True, (0, 100))
    assert 0 < link.trust.longest_stretch <= 5
    assert set(engine.rows_tried) == {3, 4}


def test_every_new_shape_is_compared_however_little_time_is_left(tmp_path):
    guard, engine = make_guard(tmp_path), LinearEngine()
    guard.checks.schedule.spare_budget.spent = guard.checks.schedule.sample_budget.spent = 1e9
    for rows in range(1, 1200):
        register(guard, engine, rows)
        guard.checks.sample_after_step()
    assert engine.rows_tried == list(range(1, 1200))


@pytest.mark.parametrize(("epoch", "batch"), [(1, 9), (EPOCHS - 1, 9), (EPOCHS - 1, -1), (6, -1)])
def test_a_fault_that_lasts_for_one_short_batch_or_one_validation_is_caught(tmp_path, epoch, batch):
    engine, validation = LinearEngine(), LinearEngine()

    def switch(*place):
        engine.spoil = validation.spoil = lambda _: 2.0 if place == (epoch, batch) else 1.0

    link = train(make_guard(tmp_path), switch, validation, engine)
    assert (link.faults, link.trust.verified) == (["wrong_result"], False)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("half", ["gpu", "cpu"])
def test_samples_that_raise_leave_the_run_unverified(tmp_path, half, strict):
    engine = LinearEngine()
    failing = engine if half == "gpu" else engine.cpu

    def switch(epoch, batch):
        failing.spoil = raising(MemoryError("no room")) if epoch in (4, 5) else lambda _: 1.0

    link = train(make_guard(tmp_path, fallback={"strict": strict}), switch, engine=engine)
    assert link.faults == ["unchecked"] * strict
    assert strict or link.trust.doubts == ("a check failed to run: MemoryError: no room",)


def test_a_shape_that_was_never_compared_is_not_covered_by_the_others(tmp_path):
    guard, engine = make_guard(tmp_path, fallback={"strict": False}), LinearEngine()
    engine.spoil = lambda batch: 1.0 / (len(batch) - 3) * (len(batch) - 3)
    for rows in (4, 3, 4):
        register(guard, engine, rows)
        guard.checks.sample_after_step()
    assert (guard.checks.verify(), guard.link.trust.verified) == (False, False)


@pytest.mark.parametrize("may_stay", [True, False])
def test_an_engine_that_cannot_be_compared_is_reported_only_if_it_stays_on_the_gpu(tmp_path, may_stay):
    from macml.runner.worker.guard.ledger import Call

    guard, engine = make_guard(tmp_path), LinearEngine()
    engine.spoil = raising(CannotCompare("it reads an iterator"))
    assert not guard.checks.register_step(Call(engine, np.ones((2, 3))), [], may_stay)
    assert guard.link.faults == ["unchecked"] * may_stay


def test_an_order_to_stop_is_obeyed_with_a_checked_checkpoint(tmp_path):
    guard = make_guard(tmp_path)

    def tell_to_stop(epoch, batch):
        guard.link.told_to_stop = (epoch, batch) == (2, 4)

    with pytest.raises(Stop):
        train(guard, tell_to_stop, engine=LinearEngine())
    assert (guard.link.trust.start, guard.link.trust.verified) == ((0, 25), True)
    assert (tmp_path / "checkpoints").is_dir()
