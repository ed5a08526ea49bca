"""A step through the child, against the same step under Keras on MLX directly."""

import contextlib
import statistics
import subprocess
import sys

from speed.measuring import PLAIN, Result, alternately

TURNS = 20
"""In a round. The two sides take short turns, since this machine's pace wanders by more than the difference."""


@contextlib.contextmanager
def stepper(model, way):
    line, pipe = [sys.executable, PLAIN / "mlx_steps.py", model, way], subprocess.PIPE
    with subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as process:

        def milliseconds():
            print(file=process.stdin, flush=True)
            return 1000 * float(process.stdout.readline())

        milliseconds()  # It compiles.
        yield milliseconds


def through_the_child(bench):
    for model in ("MLP", "CNN", "LSTM"):
        with stepper(model, "child") as child, stepper(model, "direct") as direct:
            rounds = [alternately(TURNS, child, direct) for _ in range(bench.rounds)]
        more = [statistics.median(a - b for a, b in zip(*sides, strict=True)) for sides in rounds]
        ours, theirs = (statistics.median(t for sides in rounds for t in sides[side]) for side in (0, 1))
        shown = "{:+.2f} ms", f"{ours:.3g} ms", f"{theirs:.3g} ms"
        yield Result(f"a step through MLX's child: {model}", more, max(1.0, theirs / 10), False, *shown)
