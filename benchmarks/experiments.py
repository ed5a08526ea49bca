"""Run every shipped experiment, checks included, on the Metal-shaped test device and a few rows of data.

Each must end verified on the GPU, in one attempt and with no layer pinned.

    python benchmarks/experiments.py [NAME ...]
"""

import sys

from workbench import harness, scratch, verdict

# isort: split
from models.shipped import EXPERIMENTS, JOBS  # The workbench puts the tests on the path.

# The test device is slower than the CPU, so a race would move every run.
BRIEFLY = ("train.epochs=1", "train.batch_size=8", "fallback.race=false", "mlflow.enabled=false")


def runs_cleanly(folder, name):
    folder.mkdir()
    run = harness.train(folder, *JOBS[name](folder), *BRIEFLY, "hydra.mode=RUN", faults={"metal": True})
    found = run.exit_status == 0 and (run.faults, run.final_plan, run.summary["verified"])
    is_clean = bool(found) and not run.faults and run.final_plan[0] == "gpu" and run.summary["verified"]
    print(f"{name}: {found if is_clean else run.screen}", flush=True)
    return is_clean


if __name__ == "__main__":
    with scratch() as root:
        ends = [runs_cleanly(root / name, name) for name in sys.argv[1:] or EXPERIMENTS]
    verdict(all(ends))
