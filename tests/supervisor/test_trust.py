"""The real supervisor, through seeded histories of faults. Wrong steps never lie behind `verified: true`."""

import multiprocessing
import random

import pytest
from supervisor.histories import ENDS, SHAPES, STEPS

from harness import Run

MOST_RESUMES = 12


def fate(draw):
    wrong_from = draw.choice([None, draw.randint(1, 30)])
    checks = draw.choices(["work", "raise", "cannot"], [8, 1, 1])[0]
    shapes = draw.sample(SHAPES, draw.randint(1, 3))
    ending = draw.choice(ENDS), draw.randint(1, 35)
    return wrong_from, *ending, draw.randint(3, 25), checks, shapes, draw.choice(shapes)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.full) for n in range(10, 80))]
)
def test_no_wrong_step_is_ever_called_verified_and_every_history_finishes(supervise, tmp_path, seed):
    draw = random.Random(seed)
    fates = [
        *(fate(draw) for _ in range(draw.randint(2, 6))),
        (None, "finish", 0, 10, "work", ["graph"], None),
    ]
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
    if all(one[4] == "work" and one[1] != "os._exit" for one in fates):
        assert run.summary["verified"], fates


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("shape", SHAPES[1:3])
def test_a_shape_whose_checks_are_knocked_out_is_never_verified_on_the_gpu(supervise, shape, strict):
    fate = 1, "finish", 0, 10, "work", SHAPES, shape, shape
    script = f"from supervisor.histories import live; live(actor, plan.device == 'gpu', *{fate})"
    run = supervise(script, fallback={"strict": strict})
    found = run.faults, run.summary["verified"], (run.folder / "result").read_text()
    assert found == ((["unchecked"], True, "") if strict else ([], False, "spoilt")), run.screen
