"""Builds a script from common habits, lets it meet an event and an edit, and compares the outcome with `python`.

What `python` must have been given depends on the situation. After a restart or a resume it is the project as the run
first found it. For a rerun it is the project as it is when the second command starts.
"""

import contextlib
import itertools
import json
import random
import re
import shutil
import signal
import sqlite3
import subprocess
from dataclasses import dataclass

import numpy as np
import psutil

import harness
from macml.runner import machine

EVENTS = ("crash", "wrong result", "kill", "own error")
CODE_EDITS = ("before training", "inside training", "after training", "module")
EDITS = ("none", *CODE_EDITS, "data", "disk", "settings")
SAME_MATHS = {"TF_ENABLE_ONEDNN_OPTS": "1", "TF_NUM_INTRAOP_THREADS": str(machine.compute_threads())}

# The gate lies in the cache folder, which is no input. While it exists, the fourth epoch waits for the test.
HEAD = """\
import json, os, sqlite3, time
import keras, numpy as np, tensorflow as tf
import parts

def wait_at_the_gate(epoch, logs):
    gate = os.path.join(os.environ["MACML_HOME"], "gate")
    if epoch == 3 and os.path.exists(gate):
        os.makedirs(gate + "-reached", exist_ok=True)
        while os.path.exists(gate): time.sleep(0.01)

class Model(keras.Sequential):
    def test_step(self, data):
        return super().test_step((data[0] * 1.0, data[1]))  # inside training

def report(history):
    print("last loss", history["loss"][-1] * 1.0)  # after training

keras.utils.set_random_seed(0)
table = np.load("table.npy"); x, y = table[:, :4], table[:, 4:]
rate, late_rate, shrink = 0.02, 1.0, 1.0
late_rate *= 1.0  # before training
callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=wait_at_the_gate)]
data = None
model = Model([keras.Input((4,)), keras.layers.Dense(parts.UNITS, "relu"), keras.layers.Dense(1)])
print("started")
"""
TRAIN = """
callbacks.append(keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: epoch == 2 and model.set_weights(
    [weight * late_rate * shrink * parts.LATE for weight in model.get_weights()])))
model.compile(keras.optimizers.SGD(rate), "mse", jit_compile=False)
given = {"x": x, "y": y} if data is None else {"x": data}
history = model.fit(**given, validation_data=(x[:32], y[:32]), epochs=6, verbose=0, callbacks=callbacks).history
"""
END = """
report(history)
print(json.dumps(history))
"""
TYPO = "prnt('done')\n"
PARTS = """\
import keras
UNITS = 8
LATE = 1.0  # module

class Decay(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.set_weights([weight * 0.99 for weight in self.model.get_weights()])
        print("epoch", epoch, logs["loss"])
"""
# Each habit has its lines before training, and those after it.
HABITS = {
    "memory-map": (
        'mapped = np.load("scaled.npy", mmap_mode="r+"); mapped *= 0.9; mapped.flush(); y = y * np.array(mapped)',
        "",
    ),
    "cache": (
        'if os.path.exists("features.npy"): x = np.load("features.npy")\n'
        'else: x = np.tanh(x); np.save("features.npy", x)',
        "",
    ),
    "tf.data cache": ('data = tf.data.Dataset.from_tensor_slices((x, y)).cache("train.cache").batch(32)', ""),
    "load if it exists": (
        'if os.path.exists("last.weights.h5"): model.load_weights("last.weights.h5")\n'
        'callbacks.append(keras.callbacks.ModelCheckpoint("last.weights.h5", save_weights_only=True))',
        "",
    ),
    "skip what is done": (
        'if not os.path.exists("results/mean.json"):\n'
        '    os.makedirs("results", exist_ok=True); os.system("cp config.json results/")\n'
        '    with open("results/mean.json", "w") as file: json.dump(float(y.mean()), file)\n'
        'with open("results/mean.json") as file: y = y - json.load(file)',
        "",
    ),
    "append": (
        'with open("notes.txt", "a") as notes: print("started", file=notes)\n'
        'callbacks.append(keras.callbacks.CSVLogger("log.csv", append=True))',
        'with open("notes.txt", "a") as notes: print(history["loss"][-1], file=notes)',
    ),
    "SQLite": (
        'db = sqlite3.connect("runs.db"); db.execute("create table if not exists runs (loss)")\n'
        'db.execute("insert into runs values (0)"); db.commit()\n'
        'shrink *= 0.95 ** db.execute("select count(*) from runs").fetchone()[0]',
        'db.execute("insert into runs values (?)", history["loss"][-1:]); db.commit(); db.close()',
    ),
    "config file": ('with open("config.json") as file: shrink *= json.load(file)["shrink"]', ""),
    "environment variable": ('shrink *= float(os.environ.get("SHRINK", 1))', ""),
    "schedule": (
        "rate = keras.optimizers.schedules.PiecewiseConstantDecay([4, 8], [0.02, 0.03 * late_rate, 0.01])",
        "",
    ),
    "callback in another module": ("callbacks.append(parts.Decay())", ""),
}


@dataclass(frozen=True)
class Combination:
    habits: tuple
    event: str
    edit: str

    def __str__(self):
        return f"{self.event}; edit: {self.edit}; {', '.join(self.habits)}"

    @property
    def script(self):
        before, after = zip(*(HABITS[name] for name in self.habits), strict=True)
        return HEAD + "\n".join(before) + TRAIN + "\n".join(after) + END


def combination(seed):
    """Seeds go through every pair of an event and an edit in turn, and draw the habits."""
    pairs = list(itertools.product(EDITS, EVENTS))
    edit, event = pairs[seed % len(pairs)]
    draw = random.Random(seed)
    chosen = set(draw.sample(list(HABITS), draw.randint(2, 7)))
    if edit == "settings":
        chosen.add(draw.choice(["config file", "environment variable"]))
    return Combination(tuple(name for name in HABITS if name in chosen), event, edit)


def _write_table(project, seed):
    x = np.random.default_rng(seed).normal(size=(96, 4))
    np.save(project / "table.npy", np.c_[x, np.abs(x).sum(axis=1)].astype("float32"))


def _make_project(project, script):
    project.mkdir(parents=True)
    _write_table(project, 0)
    np.save(project / "scaled.npy", np.ones((96, 1), "float32"))
    texts = {"s.py": script, "parts.py": PARTS, "config.json": '{"shrink": 0.9}', "notes.txt": "last week\n"}
    for name, text in texts.items():
        (project / name).write_text(text)


def _apply_edit(project, case):
    """Returns the environment variables that the next command gets."""
    if case.edit in CODE_EDITS:
        path = project / ("parts.py" if case.edit == "module" else "s.py")
        edited, count = re.subn(rf"1\.0(.*# {case.edit})", r"0.7\1", path.read_text())
        assert count == 1
        path.write_text(edited)
    elif case.edit == "data":
        _write_table(project, 1)
    elif case.edit == "disk":
        (project / "plots").mkdir()
        (project / "plots" / "mine.txt").write_text("made by hand")
        if case.event == "own error":  # The files are the user's now.
            for name in ("features.npy", "last.weights.h5", "results/mean.json"):
                (project / name).unlink(missing_ok=True)
            (project / "notes.txt").write_text("tidied\n")
    elif case.edit == "settings" and "config file" in case.habits:
        (project / "config.json").write_text('{"shrink": 0.6}')
    elif case.edit == "settings":
        return {"SHRINK": "0.6"}
    return {}


def _held_in(path):
    """A file's content as text, since databases and weights hold the same values in differing bytes."""
    if path.suffix == ".npy":
        return str(np.load(path).tolist())
    if path.suffix == ".db":
        with contextlib.closing(sqlite3.connect(path)) as database:
            return "\n".join(database.iterdump())
    if path.suffix == ".h5":
        import h5py

        found = []
        with h5py.File(path) as file:
            file.visititems(
                lambda _, item: found.append(item[()].tolist()) if hasattr(item, "shape") else None
            )
        return str(found)
    return path.read_bytes().decode("latin-1")


def _folder(project):
    names = sorted(harness.contents(project, ours=()))
    return {name: _held_in(project / name) if (project / name).is_file() else "" for name in names}


def _agree(ours, theirs, *, exactly):
    number = r"-?\d+\.\d+(?:e-?\d+)?"
    if exactly or ours == theirs:
        return ours == theirs
    values = [np.array(re.findall(number, text), float) for text in (ours, theirs)]
    return re.sub(number, "", ours) == re.sub(number, "", theirs) and np.allclose(
        *values, rtol=1e-3, atol=1e-5
    )


class _Commands:
    """Starts `macml-run s.py > output` in one project, with the run folder and the cache beside it."""

    def __init__(self, root):
        self.root, self.project, self.gate = root, root / "ours", root / "home" / "gate"
        self.run = harness.Run(root, root / "run")
        self.gate.parent.mkdir()

    def start(self, variables, faults=None):
        settings = ["mlflow.enabled=false", "fallback.race=false", "checkpoint.every_seconds=0"]
        line = [harness.command("macml-run"), "--out=../run", *(f"--set={item}" for item in settings), "s.py"]
        env = harness.environment(self.root, faults) | {"MACML_HOME": str(self.gate.parent)} | variables
        with (self.root / "ours.out").open("w") as output, (self.root / "screen.txt").open("w") as screen:
            return subprocess.Popen(
                line, cwd=self.project, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=screen
            )

    def start_and_wait_at_the_gate(self, variables, faults=None):
        self.gate.touch()
        process = self.start(variables, faults)
        harness.wait_for(lambda: self.gate.with_name("gate-reached").exists() or process.poll() is not None)
        assert process.poll() is None, (self.root / "screen.txt").read_text()
        return process

    def finish(self, process):
        self.run = harness.finish(process, self.root)
        return self.run

    @property
    def steps(self):
        return sum(event["count"] for event in self.run.events("StepsEnded"))


def _end_first_command(commands, case):
    """Returns whether the next command is a rerun, which takes the project as it is then."""
    script = commands.project / "s.py"
    if case.event == "kill":
        process = commands.start_and_wait_at_the_gate({})
        workers = harness.workers_of(process)
        process.kill()
        process.wait()
        harness.wait_for(lambda: not any(map(_is_running, workers)))
        commands.gate.unlink()
        return case.edit in CODE_EDITS
    script.write_text(case.script + TYPO)
    assert commands.finish(commands.start({})).faults == ["user_error"], commands.run.screen
    script.write_text(case.script)
    return True


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _meet_a_fault(commands, case, variables, while_waiting):
    faults = {"wrong_relu": {"step": 12, "times": 1}} if case.event == "wrong result" else None
    process = commands.start_and_wait_at_the_gate(variables, faults)
    while_waiting()
    worker = harness.workers_of(process)[0]
    if case.event == "crash":
        worker.send_signal(signal.SIGABRT)
        harness.wait_for(lambda: not _is_running(worker))
    commands.gate.unlink()
    run = commands.finish(process)
    assert {"crash": "native_crash", "wrong result": "wrong_result"}[case.event] in run.faults, run.screen


def outcome(case, root, python):
    """Returns "equal", "stopped" or what differs, and the steps that the last command has computed."""
    commands, plain, variables = _Commands(root), root / "python", {}
    ours = commands.project
    _make_project(ours, case.script)
    shutil.copytree(ours, plain)
    is_a_fault = case.event in ("crash", "wrong result")
    # A run cannot be expected to undo an edit of its inputs, so there the fault strikes the rerun.
    is_edited_meanwhile = is_a_fault and case.edit not in ("data", "settings")
    if not is_edited_meanwhile:
        is_rerun = _end_first_command(commands, case)
        variables = _apply_edit(ours, case)
        if is_rerun:
            shutil.rmtree(plain)
            shutil.copytree(ours, plain)
        else:
            _apply_edit(plain, case)
    before, steps_before = _folder(ours), commands.steps
    if is_a_fault:
        _meet_a_fault(commands, case, variables, lambda: is_edited_meanwhile and _apply_edit(ours, case))
    else:
        commands.finish(commands.start(variables))
    run, steps = commands.run, commands.steps - steps_before
    if "To start over" in run.screen:
        return ("stopped" if _folder(ours) == before else "stopped, and changed the folder"), steps

    status = python.run(plain, "s.py", root / "python.out", variables | {"MACML_HOME": str(root / "no-gate")})
    assert status == 0, (root / "python.out.errors").read_text()
    if is_edited_meanwhile:  # Python had read its code before the edit.
        _apply_edit(plain, case)
    found = _folder(ours) | {"the output": (root / "ours.out").read_text()}
    right = _folder(plain) | {"the output": (root / "python.out").read_text()}
    differing = [
        name
        for name in sorted(found.keys() | right.keys())
        if name not in found.keys() & right.keys()
        or not _agree(found[name], right[name], exactly=case.event != "wrong result")
    ]
    if run.exit_status or not run.summary["verified"]:
        differing.append(f"the summary ({json.dumps(run.summary['cause'] or run.summary['not_checked'])})")
    return (f"differs in {', '.join(differing)}" if differing else "equal"), steps
