"""Scripts of common habits meet an event and an edit. Each must end as under `python`, or stop and change nothing."""

import argparse
import contextlib
import os
import shutil
from collections import Counter

from workbench import scratch, verdict

# isort: split
from forking_python import ForkingPython
from rerun_combinations import SAME_MATHS, combination, outcome

MOST_STOPPED = 0.05

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs=3, default=(0, 200, 1), metavar=("FIRST", "END", "STEP"))
    seeds = range(*parser.parse_args().seeds)
    counts = Counter()
    print("| seed | combination | outcome | steps of the last command |\n" + "|---" * 4 + "|", flush=True)
    with scratch() as folder, contextlib.closing(ForkingPython(os.environ | SAME_MATHS)) as python:
        for seed in seeds:
            case, root = combination(seed), folder / str(seed)
            root.mkdir()
            try:
                result, steps = outcome(case, root, python)
            except AssertionError as error:
                result, steps = f"did not run as planned: {str(error)[-300:]!r}", ""
            counts[result if result in ("equal", "stopped") else "wrong"] += 1
            print(f"| {seed} | {case} | {result} | {steps} |", flush=True)
            shutil.rmtree(root)
    print(
        f"Of {len(seeds)}, {counts['equal']} were equal, {counts['stopped']} stopped and {counts['wrong']} were wrong."
    )
    verdict(not counts["wrong"] and counts["stopped"] <= MOST_STOPPED * len(seeds))
