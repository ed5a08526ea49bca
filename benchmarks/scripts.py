"""Scripts that their fault breaks under plain `python` must end under macml-run as they do on a healthy machine."""

import argparse
import re
import subprocess
import sys
import time

import psutil
from workbench import harness, in_parallel, scratch, verdict

SCRIPT = harness.TESTS / "worker" / "script" / "running" / "samples" / "workloads.py"
LIMIT_MB, HANG_SECONDS = 2000, 10
FAULTS = {
    "check_script": {},
    "adamw": {"unfused_error": True},
    "cnn": {"unfused_crash": True},
    "relu": {"bad_fusion": True},
    "fine_tuning": {"missing_addn": True},
    "embedding": {},
    "cnn, shapes": {"spurious_shape": True},
    "cnn, command buffer": {"command_buffer": {"step": 100, "times": 1}},
    "augmented": {"hang": {"step": 100, "times": 1}},
    "predict_loop": {"leak": {"step": 244, "relu": 1, "amount": 75}},
    "generator": {"leak": {"amount": 8}},
    "bidirectional_rnn": {"delay": {"amount": 200}},
    "lstm_grid": {},
}


def accuracy(text):
    found = re.findall(r"^accuracy: ([\d.]+)$", text, re.MULTILINE)
    return float(found[-1]) if found else None


def plain(cwd, workload, faults, patience):
    """How `python` ends, on a machine with LIMIT_MB of memory and a user who waits `patience` seconds."""
    cwd.mkdir(parents=True)
    with (cwd / "screen.txt").open("w") as screen:
        env, began = harness.environment(cwd, faults), time.monotonic()
        process = psutil.Popen(
            [sys.executable, SCRIPT, workload], env=env, stdout=screen, stderr=subprocess.DEVNULL
        )
    while process.poll() is None:
        too_big, too_long = process.memory_info().rss > LIMIT_MB << 20, time.monotonic() - began > patience
        if too_big or too_long:
            process.kill()
            return "out of memory" if too_big else f"not done after {patience:.0f} s"
        time.sleep(0.1)
    return accuracy((cwd / "screen.txt").read_text()) or f"exit status {process.returncode}"


def compare(folder, name):
    workload, began = name.partition(",")[0], time.monotonic()
    healthy = plain(folder / "healthy", workload, None, harness.PATIENCE_SECONDS)
    broken = plain(folder / "plain", workload, FAULTS[name], 2 * (time.monotonic() - began))
    settings = [
        f"monitor.memory_limit_mb={LIMIT_MB}",
        f"monitor.hang_seconds={HANG_SECONDS}",
        "mlflow.enabled=false",
    ]
    arguments = [
        "--out=run",
        *(f"--set={item}" for item in (*settings, "fallback.remember=false")),
        SCRIPT,
        workload,
    ]
    run = harness.finish(harness.start(folder, *arguments, program="macml-run", faults=FAULTS[name]), folder)
    ours = accuracy(run.screen)
    print(
        f"| {name} | {healthy} | {broken} | {ours} | {', '.join(run.faults)} | {run.final_plan} |", flush=True
    )
    if run.exit_status:
        print(run.screen)
    # A remedy may round otherwise, which moves the accuracy as another seed would.
    return run.exit_status == 0 and broken != healthy and bool(run.faults) and ours > healthy - 0.03


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=FAULTS, action="append")
    print("| script | healthy | python | macml-run | faults | ends on |\n" + "|---" * 6 + "|")
    with scratch() as folder:
        verdict(
            all(in_parallel(lambda name: compare(folder / name, name), parser.parse_args().only or FAULTS))
        )
