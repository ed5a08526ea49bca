"""SIGKILLs at seeded random moments must change no weight, and no point in MLflow."""

import argparse
import contextlib
import random
import time
from collections import Counter

import psutil
from workbench import harness, in_parallel, scratch, verdict

KILLS_A_RUN = 25
MOMENTS = {"between steps": 5, "in a checkpoint write": 4, "while starting": 1}


def job(kills):
    model = harness.custom("everything_random")
    return [*model, "device=cpu", f"train.epochs={2 * kills + 2}", "checkpoint.every_seconds=0.05"]


def broken_run(cwd, kills, seed):
    """The run, and the kills that were made, by victim and moment. Fewer if the run ended first."""
    chance, made = random.Random(seed), Counter()
    run = harness.Run(cwd, cwd / "run")
    process = harness.start(cwd, "hydra.run.dir=run", *job(kills))
    attempts_seen = 0
    while made.total() < kills:
        (moment,) = chance.choices(list(MOMENTS), list(MOMENTS.values()))
        victim = "supervisor" if chance.random() < 0.25 else "worker"
        attempts_seen = wait_for_moment(run, process, moment, attempts_seen, chance)
        if process.poll() == 0:
            break
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            supervisor = psutil.Process(process.pid)
            (supervisor if victim == "supervisor" else supervisor.children()[0]).kill()
            made[victim, moment] += 1
        if victim == "supervisor" or process.poll() is not None:
            process.wait()
            process = harness.start(cwd, "resume=run")
    return harness.finish(process, cwd), made


def wait_for_moment(run, process, moment, attempts_seen, chance):
    def wait(condition):
        harness.wait_for(lambda: condition() or process.poll() is not None)

    wait(lambda: len(run.events("AttemptStarted")) > attempts_seen)
    attempts = run.events("AttemptStarted")
    if moment == "while starting":
        time.sleep(chance.uniform(0.2, 4))
        return len(attempts)
    wait(lambda: any(event["time"] > attempts[-1]["time"] for event in run.events("StepsEnded")[-1:]))
    time.sleep(chance.uniform(0, 0.5))
    while moment == "in a checkpoint write" and process.poll() is None:
        if any(run.folder.glob("checkpoints/.partial-*")):
            break
        time.sleep(0.001)
    return len(attempts)


def differences(broken, unbroken):
    found = [] if broken.exit_status == 0 else [f"exit status {broken.exit_status}"]
    found += ["the weights"] * (broken.weights_digest != unbroken.weights_digest)
    found += [name for name in ("loss", "accuracy", "val_loss") if broken.curve(name) != unbroken.curve(name)]
    steps = [step for step, _ in broken.curve("loss")]
    found += ["a step logged twice"] * (len(steps) != len(set(steps)))
    return found + ["the MLflow runs"] * ([run.info.status for run in broken.mlflow_runs()] != ["FINISHED"])


def chaos(folder, kills, seed=0):
    """The kills made, and all that came out differently from the unbroken run."""
    each = min(kills, KILLS_A_RUN)

    def one(index):
        if index == 0:
            return harness.train(folder / "unbroken", *job(each))
        return broken_run(folder / str(index), each, seed + index)

    unbroken, *broken = in_parallel(one, range(1 + -(-kills // each)))
    return sum((made for _, made in broken), Counter()), [
        d for run, _ in broken for d in differences(run, unbroken)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with scratch() as folder:
        made, found = chaos(folder, arguments.kills, arguments.seed)
    for (victim, moment), count in sorted(made.items()):
        print(f"{count:4} kills of the {victim} {moment}")
    print(f"{made.total():4} in all. Differences from the unbroken run: {', '.join(found) or 'none'}.")
    verdict(made.total() >= arguments.kills and not found)
