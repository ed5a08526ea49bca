"""The table of patches says what is installed, and each of them is really called."""

import json
import re
from importlib import metadata
from pathlib import Path

import pytest

from harness import TESTS, macml_run

TABLE = (TESTS.parent / "runner/worker/patches.md").read_text()
ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]] for line in TABLE.splitlines() if line.startswith("| ")
][1:]
# These patch Python itself, matplotlib or our own objects, or only take patches off.
OF_OTHER_THINGS = {"attempt", "after_import", "figures", "link", "notebook", "kernel_shell"}
OF_OTHER_THINGS |= {"databases", "open_files", "questions", "shell_commands", "steps_loop", "stored_code"}
REMEDIES = "fallback.start_with=[xla_off,'pin_to_cpu:pinned/Relu',micro_batch:2]"


def test_every_module_that_patches_is_in_the_table():
    sources = [path for folder in ("runner", "callbacks") for path in (TESTS.parent / folder).rglob("*.py")]
    patching = {path.stem for path in sources if "macml.callbacks.patching import" in path.read_text()}
    assert patching - OF_OTHER_THINGS == {module for row in ROWS for module in row[0].split(", ")}


@pytest.mark.tensorflow
@pytest.mark.legacy
def test_each_patch_is_installed_and_called(tmp_path):
    installed, called = set(), set()
    for name, settings in (("tuning", []), ("remedies", [REMEDIES])):
        line = Path(__file__).with_name("patched_script.py"), name
        run, printed = macml_run(
            tmp_path / name, *line, settings=["mlflow.enabled=false", *settings], faults={"metal": True}
        )
        assert (run.exit_status, run.faults) == (0, []), run.screen
        for found, keys in zip((installed, called), json.loads(printed), strict=True):
            found.update(keys)
    rows = [row for row in ROWS if not row[4] and row[3] in ("all", metadata.version("keras")[0])]
    listed = {f"{row[0]} {name}" for row in rows for name in re.findall(r"`(\w+)`", row[1])}
    shown_elsewhere = OF_OTHER_THINGS | {module for row in ROWS if row[4] for module in row[0].split(", ")}
    assert {key for key in installed if key.split()[0] not in shown_elsewhere} == listed
    assert listed - called == set()
