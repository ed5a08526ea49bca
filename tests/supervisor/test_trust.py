"""The real supervisor, through seeded histories of faults. Wrong steps never lie behind `verified: true`."""

import multiprocessing
import random

import pytest
from supervisor.histories import ENDS, STEPS

from harness import Run

MOST_RESUMES = 12


def fate(draw):
    wrong_from = draw.choice([None, draw.randint(1, 30)])
    checks = draw.choices(["work", "raise", "cannot"], [8, 1, 1])[0]
    return wrong_from, draw.choice(ENDS), draw.randint(1, 35), draw.randint(3, 25), checks


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.full) for n in range(10, 80))]
)
def test_no_wrong_step_is_ever_called_verified_and_every_history_finishes(supervise, tmp_path, seed):
    draw = random.Random(seed)
    fates = [*(fate(draw) for _ in range(draw.randint(2, 6))), (None, "finish", 0, 10, "work")]
    scripts = [
        f"from supervisor.histories import live; live(actor, plan.device == 'gpu', *{one})" for one in fates
    ]
    run, device = Run(tmp_path, tmp_path / "run"), draw.choice(["auto", "gpu"])

    for resumes in range(MOST_RESUMES):
        settings = {"device": device, "fallback": {"remember": False}, "monitor": {"hang_seconds": 1}}
        # In a process of its own, since a worker may kill it.
        supervisor = multiprocessing.get_context("fork").Process(
            target=supervise, args=scripts, kwargs={"resume": resumes > 0, **settings}
        )
        supervisor.start()
        supervisor.join()
        if run.summary["status"] == "finished":
            break
        device = draw.choice(["auto", "gpu", "cpu"])

    assert (run.summary["status"], run.summary["steps"]) == ("finished", STEPS), fates
    assert not (run.summary["verified"] and (run.folder / "result").read_text()), fates
    assert run.summary["verified"] != bool(run.summary["not_checked"])
    if all(one[-1] == "work" for one in fates):
        assert run.summary["verified"], fates
