import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from macml.callbacks.events import Fault, FaultKind
from macml.runner import machine
from macml.runner.policy.history import Attempt
from macml.runner.policy.plan import Plan
from macml.runner.records import remembered
from macml.runner.records.job import Job

XLA = "link.send(e.ErrorRaised('op', 'could not find registered platform with id')); os._exit(0)"
CRASH = "steps(5); os.abort()"
RACE_LOST = "steps(5, 1.0); see('slow', seconds_per_step=1.0)"
OTHER_MODEL = {"family": "cnn", "model": "cnn 8", "optimizer": "Adam", "data": "digits", "batch_size": "32"}


def test_a_cure_serves_the_next_run_and_is_announced(supervise):
    supervise(XLA, "steps(1)")
    second = supervise("steps(1)", folder="second", traits=OTHER_MODEL)
    assert second.final_plan == ("gpu", ["xla_off"])
    assert "remembered" in second.screen
    assert supervise("steps(1)", folder="third", fallback={"remember": False}).final_plan == ("gpu", [])


def test_a_lasting_crash_sends_only_that_model_to_the_cpu(supervise):
    supervise(CRASH, CRASH, "steps(1)")
    assert supervise("steps(1)", folder="same").final_plan == ("cpu", ["cpu"])
    assert supervise("steps(1)", folder="other", traits=OTHER_MODEL).final_plan == ("gpu", [])
    assert supervise("steps(1)", folder="forced", device="gpu").final_plan == ("gpu", [])


@pytest.mark.parametrize(
    "scripts",
    [
        [CRASH, "steps(1)"],
        ["link.send(e.ErrorRaised('op', 'a strange error')); os._exit(0)", "steps(1)"],
        ["os.kill(os.getpid(), 9)"] * 2 + ["steps(1)"],
        [XLA, "os._exit(3)"],
    ],
    ids=["a passing crash", "a passing op error", "kills from outside", "no cure"],
)
def test_what_proves_nothing_is_not_remembered(supervise, scripts):
    assert supervise(*scripts).faults
    assert remembered.unexpired() == []


def test_an_upgrade_forgets(supervise, monkeypatch):
    supervise(XLA, "steps(1)")
    upgraded = {**machine.stack(), "tensorflow": "9.9"}
    monkeypatch.setattr(machine, "stack", lambda: upgraded)
    assert supervise("steps(1)", folder="second").final_plan == ("gpu", [])


def test_a_timing_verdict_expires_in_a_week(supervise, monkeypatch):
    supervise(RACE_LOST, "steps(1)")
    now = time.time()
    for days, kept in ((6, ["cpu"]), (8, [])):
        monkeypatch.setattr(time, "time", lambda days=days: now + days * 86400)
        assert [lesson.remedy for lesson in remembered.unexpired()] == kept


def learn(optimizer):
    history = (Attempt(Plan(), Fault(FaultKind.OPTIMIZER)),)
    job = Job("train", {}, "job", traits={"optimizer": optimizer})
    remembered.learn(job, history, "legacy_optimizer", Plan("gpu", ("legacy_optimizer",)))


def test_concurrent_runs_lose_no_lesson():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(learn, map(str, range(24))))
    assert len(remembered.unexpired()) == 24


def test_a_damaged_store_starts_afresh_and_a_later_one_is_left_alone():
    remembered.store_path().write_text("{ torn")
    learn("Adam")
    assert len(remembered.unexpired()) == 1
    later = json.dumps({"format": 2})
    remembered.store_path().write_text(later)
    learn("Adam")
    assert remembered.store_path().read_text() == later


def test_a_cure_is_kept_although_another_fault_then_ends_on_the_cpu(supervise):
    supervise("see('optimizer', in_update=True)", "steps(5); see('unknown')", "steps(5)")
    assert [lesson.remedy for lesson in remembered.unexpired()] == ["legacy_optimizer"]


def test_two_crashes_at_unrelated_steps_do_not_ban_the_gpu(supervise):
    run = supervise(CRASH, "steps(40); os.abort()", "steps(5)")
    assert (run.final_plan[0], remembered.unexpired()) == ("cpu", [])
