"""Healthy runs on a healthy GPU must raise no fault, on a quiet machine and beside a busy loop on every core."""

import argparse
import os
import subprocess
import sys
from pathlib import Path

from workbench import harness, in_parallel, scratch, verdict

MODELS = {
    "mlp": ["train.epochs=10"],
    "wide": ["model.units=512", "model.dropout=0.2", "train.batch_size=64", "train.epochs=10"],
    "cnn": ["model=cnn", "train.epochs=6"],
    "random": [*harness.custom("everything_random"), "train.epochs=6"],
    "lstm": [*harness.custom("lstm"), "train.epochs=6"],
}
ARMED = ["mlflow.enabled=false", "fallback.race=false", "fallback.start_with=[xla_off,cudnn_off]"]


def healthy_run(folder, seed, busy, traces):
    name = list(MODELS)[seed % len(MODELS)]
    label = f"{seed:02}-{name}{'-busy' * busy}"
    recorder = f"+callbacks.trace={{_target_:trace_recorder.TraceRecorder,path:'{traces}/{label}.json'}}"
    run = harness.train(folder / label, *MODELS[name], *ARMED, f"seed={seed}", recorder, faults={})
    alarms = [event["fault"]["evidence"] for event in run.events("FaultSeen")] + run.faults
    alarms += [f"exit status {run.exit_status}"] * (run.exit_status != 0)
    notices = [event["text"] for event in run.events("Notice")]
    print(label, *alarms, *notices, sep="  |  ", flush=True)
    return alarms, notices


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument(
        "--traces", type=Path, help="keep the recorded traces here, as in tests/callbacks/detectors/traces"
    )
    arguments = parser.parse_args()
    half = arguments.runs // 2
    with scratch() as folder:
        traces = (arguments.traces or folder).absolute()
        results = in_parallel(lambda seed: healthy_run(folder, seed, False, traces), range(half))
        loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(os.cpu_count())]
        try:
            results += in_parallel(
                lambda seed: healthy_run(folder, seed, True, traces), range(half, arguments.runs)
            )
        finally:
            for loop in loops:
                loop.kill()
    alarmed, noticed = (sum(map(bool, column)) for column in zip(*results, strict=True))
    print(f"{len(results)} runs: {alarmed} with a false alarm, {noticed} with a notice.")
    verdict(alarmed == 0)


if __name__ == "__main__":
    main()
