"""Is the gap between macml-run and `python` on a healthy GPU ours, or rounding?

Training magnifies any difference in rounding. So each gap is set beside those that `python` shows against itself when
one weight starts out changed in its last bit. A gap that is ours would be larger than all of those.
"""

import json
import subprocess
import sys
from pathlib import Path

from workbench import harness, scratch, verdict

SCRIPT = Path(__file__).with_name("last_bit_script.py")
METAL, ROUNDS = {"metal": True}, 8
SETTINGS = ["mlflow.enabled=false", "fallback.race=false"]


def main():
    with scratch() as folder:
        line = [sys.executable, SCRIPT, *map(str, range(ROUNDS + 1))]
        plain = json.loads(
            subprocess.check_output(line, env=harness.environment(folder, METAL), stderr=subprocess.DEVNULL)
        )
        ours = {}
        for name, remedies in (("tuned", []), ("untuned", ["fallback.start_with=[fusion_off]"])):
            run, printed = harness.macml_run(
                folder / name, SCRIPT, 0, settings=SETTINGS + remedies, faults=METAL
            )
            assert run.summary["verified"] and not run.faults and "left out" not in run.screen, run.screen
            ours[name] = json.loads(printed)
    met = True
    print(f"{'':10} {'macml-run':>10} {'untuned':>10}   python with one bit changed, {ROUNDS} rounds")
    for name, (right, *changed) in plain.items():
        tuned, untuned = (abs(side[name][0] / right - 1) for side in ours.values())
        own = sorted(abs(loss / right - 1) for loss in changed)
        print(f"{name:10} {tuned:10.5%} {untuned:10.5%}   {' '.join(f'{gap:.5%}' for gap in own)}")
        met &= tuned <= max(own[-1], 1e-5)
    verdict(met)


if __name__ == "__main__":
    main()
