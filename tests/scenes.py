"""Plays a script's `scene_` functions, or those named on the command line, and fails if any does."""

import sys
import traceback

PREFIX = "scene_"


def main(namespace):
    names = sys.argv[1:] or [name.removeprefix(PREFIX) for name in namespace if name.startswith(PREFIX)]
    failures = 0
    for name in names:
        try:
            namespace[PREFIX + name]()
            print(f"passed: {name}")
        except Exception:
            failures += 1
            print(f"FAILED: {name}\n{traceback.format_exc()}")
    sys.exit(1 if failures else 0)
