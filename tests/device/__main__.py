"""Prints shell exports: eval "$(PYTHONPATH=tests python -m device metal abort:step=70,times=1 noise)"."""

import shlex
import sys
import tempfile
from pathlib import Path

from device import Setting, environment

faults: dict[str, Setting] = {}
for argument in sys.argv[1:]:
    name, _, fields = argument.partition(":")
    pairs = (field.split("=") for field in fields.split(",") if field)
    faults[name] = {key: float(value) for key, value in pairs}
metal = faults.pop("metal", None) is not None
for name, value in environment(Path(tempfile.mkdtemp(prefix="test-device-")), metal, **faults).items():
    print(f"export {name}={shlex.quote(value)}")
