import pytest

from harness import finish, start, wait_for

pytestmark = pytest.mark.tensorflow

LONG_JOB = [
    "hydra.run.dir=run",
    "train.epochs=100000",
    "mlflow.enabled=false",
    "fallback.start_with=[xla_off]",
]


def until_it_says(tmp_path, words, *overrides, faults):
    process = start(tmp_path, *LONG_JOB, *overrides, faults=faults)
    wait_for(lambda: words in (tmp_path / "screen.txt").read_text() or process.poll() is not None)
    process.terminate()
    return finish(process, tmp_path)


def test_a_slow_gpu_loses_the_race(tmp_path):
    run = until_it_says(tmp_path, "to go.", faults={"delay": {"amount": 30}})
    assert (run.exit_status, run.faults, run.final_plan) == (143, ["slow"], ("cpu", ["cpu"])), run.screen
    assert "x faster for this model" in run.attempts[0]["fault"]["evidence"]
    assert run.attempts[1]["first_step"] == run.attempts[0]["last_step"] > 0


def test_a_fast_gpu_keeps_the_run(tmp_path):
    model = ["model=custom", "model._target_=device.models.gpu_wins", "+model.milliseconds=300"]
    run = until_it_says(tmp_path, "faster for this model", *model, faults={})
    assert (run.faults, run.final_plan[0]) == ([], "gpu"), run.screen
    assert "The GPU is" in run.screen
    assert run.events("CheckpointSaved")[-1]["step"] == run.summary["steps"]
