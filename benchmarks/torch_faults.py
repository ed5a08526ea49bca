"""Does Keras on PyTorch end on the CPU's losses under every fault of the MPS test device, and ignore its rounding?

    .venv-torch/bin/python benchmarks/torch_faults.py faults    # five models, each under every fault
    .venv-torch/bin/python benchmarks/torch_faults.py noise     # 50 runs with relative noise of 1e-5

The right losses are those of plain `python` on the CPU. A kernel fault that a model's ops do not meet shows as "not met".
"""

import itertools
import sys

import numpy as np
from workbench import harness, in_parallel, scratch, verdict

from pytorch.runs import QUIET, SCRIPT, last_line, on_the_cpu  # isort: skip

MODELS = ("mlp", "cnn", "lstm", "attention", "loop")
FROM_THE_START = ("wrong_relu", "strided", "depthwise", "short_batch", "missing")
LATER = (
    "wrong_relu=always",
    "abort=once",
    "abort=always",
    "hang=once",
    "command_buffer=once",
    "oom=always",
    "leak=once",
)
STAYS_ON_THE_GPU = (*FROM_THE_START, "wrong_relu=always", "abort=once")
SETTINGS = {"hang=once": ["monitor.hang_seconds=8"], "leak=once": ["monitor.memory_limit_mb=700"]}


def run_under_fault(folder, model, fault):
    """Print one row, and return whether the run has ended as it should."""
    is_later = fault in LATER
    variables = {"EPOCHS": "16"} if fault == "leak=once" else {}
    run, printed = harness.macml_run(
        folder / f"{model}-{fault}",
        *[SCRIPT, model, *[f"{fault}@2"] * is_later],
        settings=[*QUIET, "fallback.race=false", *SETTINGS.get(fault, [])],
        faults={"mps": {} if is_later else {fault: "always"}},
        **variables,
    )
    if run.exit_status:
        print(f"| {model} | {fault} | FAILED: {run.screen[-600:]!r} |", flush=True)
        return False
    gap = np.abs(np.array(last_line(printed)) / on_the_cpu(SCRIPT, model, **variables) - 1).max()
    device, remedies = run.final_plan
    is_right = gap < 1e-4 and run.summary["verified"] and (device == "gpu" or fault not in STAYS_ON_THE_GPU)
    met = ", ".join(run.faults + remedies) or "not met"
    print(
        f"| {model} | {fault} | {met} | {device} | {gap:.1g} | {'right' if is_right else 'WRONG'} |",
        flush=True,
    )
    return is_right


def run_under_noise(folder, seed):
    """Return whether a run on a device that only rounds differently has ended verified, with no remedy."""
    model = MODELS[seed % len(MODELS)]
    options = {"settings": QUIET, "faults": {"mps": {"noise": "always"}}, "SEED": str(seed)}
    run, _ = harness.macml_run(folder / str(seed), SCRIPT, model, **options)
    is_quiet = (
        not run.exit_status and run.summary["verified"] and not run.faults and run.final_plan == ("gpu", [])
    )
    print(f"| {seed} | {model} | {'quiet' if is_quiet else 'ALARM: ' + repr(run.screen[:600])} |", flush=True)
    return is_quiet


with scratch() as folder:
    if sys.argv[1:] == ["noise"]:
        results = in_parallel(lambda seed: run_under_noise(folder, seed), range(50))
    else:
        cases = itertools.product((*FROM_THE_START, *LATER), MODELS)
        results = in_parallel(lambda case: run_under_fault(folder, *reversed(case)), cases)
print(f"{sum(results)} of {len(results)} runs ended as they should.")
verdict(all(results))
