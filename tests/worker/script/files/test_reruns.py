"""A new command on a script's run: what it leaves alone, and which changes keep a record from being replayed.

These scripts need no TensorFlow. `checkpoint()` stores a provenance as a fit call would, and prints the verdict on the
one that an earlier command has stored.
"""

import json
import os
import shutil
import subprocess

import pytest

from harness import command, contents, macml_run, mostly_full, resume

HEAD = """
import glob, json, os, sqlite3, subprocess, sys
from pathlib import Path
import helper
def checkpoint(during=lambda: None):
    from macml.runner.worker.script.calls.provenance import current
    start, stored = current.start_call(), Path("run/checkpoints/fit-0-record.npz")
    if stored.exists(): print("change:", current.find_change(start, json.loads(stored.read_text())))
    during()
    stored.parent.mkdir(exist_ok=True); stored.write_text(json.dumps(current.describe(start)))
"""
FILES = {"helper.py": "RATE = 1\ndef plot(): pass\n", "late.py": "X = 1", "a.txt": "1", "data/1.txt": "1"}


def project(cwd, script):
    for name, text in (FILES | {"s.py": HEAD + script}).items():
        (cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (cwd / name).write_text(text)
    return cwd


EVERY_HARMLESS_HABIT = """
os.makedirs("out", exist_ok=True)
if not os.path.isdir("plots"): os.mkdir("plots")
if not os.path.exists("download.bin"): Path("download.bin").write_text("fetched")
Path("download.bin").read_text(); Path("a.txt").read_text(); glob.glob("*.txt"); glob.glob("data/*")
Path("out/split.txt").write_text("same"); Path("out/split.txt").read_text()
if not os.path.exists("data/cache.txt"): Path("data/cache.txt").write_text("made")
print("started", file=open("log.txt", "a"))
os.environ["MINE"] = "set"; subprocess.run([sys.executable, "-c", "import os; os.environ['MINE']"])
subprocess.run(["cp", "s.py", "out"], env=dict(os.environ))
checkpoint(lambda: Path("best.keras").write_text("weights"))
helper.plot(); Path("labels.txt").read_text()
"""


def test_what_has_not_led_up_to_the_checkpoint_may_change(tmp_path):
    assert macml_run(project(tmp_path, EVERY_HARMLESS_HABIT + "typo"), "s.py", OTHER="1")[0].exit_status == 1
    project(tmp_path, EVERY_HARMLESS_HABIT)  # It saves a.txt again, with the same content.
    (tmp_path / "helper.py").write_text("RATE = 1\ndef plot(): print('mended')\n")
    (tmp_path / "labels.txt").touch()
    run, printed = macml_run(tmp_path, "s.py", OTHER="2", PATH=os.environ["PATH"] + ":/more")
    assert (run.exit_status, printed) == (0, "change: None\nmended\n"), run.screen
    assert (tmp_path / "log.txt").read_text() == "started\n" * 2
    assert (run.folder / "source/helper.py").read_text() == (tmp_path / "helper.py").read_text()
    assert (run.folder / "source").stat().st_mode & 0o077 == 0


CHILD = "subprocess.run([sys.executable, '-c', 'open(\"a\" + \".txt\")'])"
CHANGES = {
    "a module": ("checkpoint()", {"helper.py": "RATE = 2"}, "in helper.py"),
    "a module that training imports": (
        "checkpoint(lambda: __import__('late'))",
        {"late.py": "X = 2"},
        "in late.py",
    ),
    "a file": ("open('a.txt').read(); checkpoint()", {"a.txt": "2"}, "a.txt has changed"),
    "a file that training reads": (
        "checkpoint(lambda: open('a.txt').read())",
        {"a.txt": "2"},
        "a.txt has changed",
    ),
    "a file that a child reads": (f"{CHILD}; checkpoint()", {"a.txt": "2"}, "a.txt has changed"),
    "a file that a shell reads": (
        "os.system('cat a.txt >/dev/null'); checkpoint()",
        {"a.txt": "2"},
        "a.txt has",
    ),
    "its own count": (
        "open('a.txt', 'a').write('1'); open('a.txt').read(); checkpoint()",
        {},
        "a.txt has changed",
    ),
    "what training saved": (
        "os.path.exists('b'); checkpoint(lambda: Path('b').write_text('1'))",
        {},
        "b exists now",
    ),
    "a cache that was edited": (
        "Path('c').read_text() if Path('c').exists() else Path('c').write_text('1'); checkpoint()",
        {"c": "2"},
        "c has changed",
    ),
    "a folder": ("os.listdir('data'); checkpoint()", {"data/2.txt": ""}, "the folder data"),
    "a variable": ("os.getenv('RATE'); checkpoint()", {}, "variable RATE"),
    "a variable of a copy": ("dict(os.environ).get('RATE'); checkpoint()", {}, "variable RATE"),
}


@pytest.mark.parametrize(
    "name", mostly_full(CHANGES, "a file that training reads", "what training saved", "a variable")
)
def test_a_change_to_what_led_up_to_the_checkpoint_is_found(tmp_path, name):
    script, edits, words = CHANGES[name]
    assert macml_run(project(tmp_path, f"{script}\ntypo"), "s.py", RATE="1")[0].exit_status == 1
    for file, text in edits.items():
        (tmp_path / file).write_text(text)
    run, printed = macml_run(tmp_path, "s.py", RATE="2")
    assert words in printed, printed + run.screen


def test_a_new_seed_is_used(tmp_path):
    project(tmp_path, "import random; print(random.random()); checkpoint(); typo")
    macml_run(tmp_path, "s.py", settings=["mlflow.enabled=false", "seed=1"])
    _, printed = macml_run(tmp_path, "s.py", settings=["seed=0"])
    assert printed == "0.8444218515250481\nchange: the seed has changed\n"  # random.Random(0).random()


def test_a_rerun_leaves_the_folder_that_the_user_has_made_and_the_model_that_was_saved(tmp_path):
    project(
        tmp_path, "if helper.RATE: Path('a.txt').write_text('trained')\nopen('plots/loss.txt', 'w').close()"
    )
    assert macml_run(tmp_path, "s.py")[0].exit_status == 1
    (tmp_path / "plots").mkdir()
    (tmp_path / "helper.py").write_text("RATE = 0")
    run, _ = macml_run(tmp_path, "s.py")
    assert (run.exit_status, (tmp_path / "a.txt").read_text()) == (0, "trained"), run.screen
    assert not (run.folder / "set_aside").exists()


INTERRUPTED = """
open("a.txt", "a").write(" started")
if not os.path.exists("run/logs/attempt-2.log"): raise KeyboardInterrupt
"""


@pytest.mark.parametrize(("addition", "held"), [("# a comment", "1 started"), ("X = 2", "1 started started")])
def test_an_interrupted_run_is_resumed_unless_its_code_is_edited(tmp_path, addition, held):
    macml_run(project(tmp_path, INTERRUPTED), "s.py")
    (tmp_path / "helper.py").write_text(FILES["helper.py"] + addition)
    assert (resume(tmp_path).exit_status, (tmp_path / "a.txt").read_text()) == (0, held)


@pytest.mark.parametrize("carry", [os.rename, pytest.param(shutil.copytree, marks=pytest.mark.full)])
def test_a_project_that_is_moved_or_copied_resumes_where_it_lies_now(tmp_path, carry):
    macml_run(project(tmp_path / "old", INTERRUPTED), "s.py")
    carry(tmp_path / "old", tmp_path / "new")
    left_behind = contents(tmp_path / "old", ours=())
    assert (resume(tmp_path / "new").exit_status, (tmp_path / "new/a.txt").read_text()) == (0, "1 started")
    assert (contents(tmp_path / "old", ours=()), (tmp_path / "old").exists()) == (
        left_behind,
        carry is not os.rename,
    )


def test_a_restart_runs_the_code_that_the_command_began_with(tmp_path):
    script = """
import inspect
print(helper.RATE, inspect.getsource(helper.plot).strip())
if not os.path.exists("run/logs/attempt-2.log"):
    os.system("echo typo | tee s.p? >/dev/null; rm helpe?.py"); os.abort()  # As another program would.
"""
    run, printed = macml_run(project(tmp_path, script), "s.py")
    assert (run.exit_status, printed) == (0, "1 def plot(): pass\n" * 2), run.screen
    assert ((tmp_path / "s.py").read_text(), (tmp_path / "helper.py").exists()) == ("typo\n", False)


@pytest.mark.full
def test_an_edit_to_a_later_cell_of_a_notebook_is_harmless(tmp_path):
    def run(*cells):
        book = {"cells": [{"cell_type": "code", "source": source} for source in (HEAD, *cells)]}
        (project(tmp_path, "") / "n.ipynb").write_text(json.dumps(book))
        return macml_run(tmp_path, "n.ipynb")[1]

    run("rate = 1", "checkpoint()\ntypo", "more")
    assert "change: None" in run("rate = 1", "checkpoint()", "typo")
    assert "changed in cell 2 of n.ipynb" in run("rate = 2", "checkpoint()", "typo")


PRINTS = """
import os, sys
first = not os.path.exists("run/logs/attempt-2.log")
print("a"); os.system("echo b")
if first and sys.argv[1:]: os.system("echo theirs | tee -a ou?.txt >/dev/null")
if first: os.abort()
print("c")
"""


@pytest.mark.parametrize(
    ("rest", "held"),
    [
        ("> out.txt", "a b c"),
        (">> out.txt", "earlier a b c"),
        pytest.param("| cat > out.txt", "a b a b c", marks=pytest.mark.full),
        pytest.param("> out.txt 2>&1", "a b a b c", marks=pytest.mark.full),
        ("with-another-writer >> out.txt", "earlier a b theirs a b c"),
    ],
)
def test_only_a_file_that_standard_output_has_to_itself_is_cut_back(tmp_path, rest, held):
    (tmp_path / "s.py").write_text(PRINTS)
    (tmp_path / "out.txt").write_text("earlier\n")
    line = f"'{command('macml-run')}' --out=run --set=mlflow.enabled=false s.py {rest}"
    subprocess.run(line, shell=True, cwd=tmp_path, check=True, capture_output=True)
    lines = [line for line in (tmp_path / "out.txt").read_text().splitlines() if line in held.split()]
    assert sorted(lines) == sorted(held.split()) and lines[-3:] == ["a", "b", "c"]
