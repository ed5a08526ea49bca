"""With a GPU about 20 times slower than the CPU, a two-minute job may take at most 1.15x `device=cpu`."""

import argparse
import statistics
import time

from workbench import harness, scratch, verdict

JOB = [
    "model.units=1024",
    "model.layers=3",
    "train.batch_size=128",
    "train.jit_compile=false",
    "fallback.remember=false",
]
DELAYS_A_STEP = 14  # Three Relus, their gradients, and an update of each of eight variables.


def timed(folder, *overrides, faults):
    began = time.monotonic()
    run = harness.train(folder, *JOB, *overrides, faults=faults)
    assert run.exit_status == 0, run.screen
    return run, time.monotonic() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    with scratch() as folder:
        probe, probe_seconds = timed(folder / "probe", "device=cpu", "train.epochs=10", faults={})
        ends = [event["time"] for event in probe.events("EpochEnded")]
        epoch_seconds = (ends[-1] - ends[1]) / (len(ends) - 2)
        epochs = f"train.epochs={10 + round((arguments.seconds - probe_seconds) / epoch_seconds)}"
        step = statistics.median(e["seconds"] / e["count"] for e in probe.events("StepsEnded") if e["warm"])
        slow = {"delay": {"amount": 1000 * 19 * step / DELAYS_A_STEP}}
        ratios = []
        for index in range(arguments.rounds):
            _, cpu = timed(folder / f"cpu{index}", "device=cpu", epochs, faults=slow)
            run, auto = timed(folder / f"auto{index}", epochs, faults=slow)
            ratios.append(auto / cpu)
            print(f"device=cpu {cpu:.0f} s, device=auto {auto:.0f} s: {run.attempts[0]['fault']['evidence']}")
    print(f"auto / cpu = {statistics.median(ratios):.3f} (from {min(ratios):.3f} to {max(ratios):.3f})")
    verdict(statistics.median(ratios) <= 1.15)


if __name__ == "__main__":
    main()
