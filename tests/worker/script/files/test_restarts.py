"""What a restarted script finds on the disk. These scripts need no TensorFlow, so each case has its own."""

import errno
import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import time

import pytest

from harness import Run, command, contents, finish, macml_run, mostly_full, resume, start, wait_for
from macml.callbacks import events as e
from macml.runner.records import undo_log
from macml.runner.records.job import Job
from macml.runner.records.run_folder import story_of
from macml.runner.records.story import Story
from macml.runner.supervisor import restoring, script_files
from macml.runner.supervisor.script_files import ScriptFiles

HEAD = """
import mmap, os, pathlib, shutil, sqlite3, subprocess, sys, time
from pathlib import Path
first = not os.path.exists("run/logs/attempt-2.log") and os.path.exists("run")
def crash():
    if first: os.abort()
def wait_for_the_test():
    if first:
        os.mkfifo("waiting"); os.stat("waiting")
        while os.path.exists("waiting"): time.sleep(0.01)
"""
CHANGES = """
os.makedirs("made/deep")
Path("made/deep/new.txt").write_text("new")
with open("log.txt", "a") as log: log.write("one more\\n")
held = open("held.txt", "a"); held.write("never closed\\n"); held.flush()
Path("count.txt").write_text(str(int(Path("count.txt").read_text()) + 1))
os.rename("old", "older")
with open("older/a.txt", "r+") as file: file.write(file.read())
shutil.rmtree("cleared"); Path("cleared").write_text("a file now")
os.remove("gone.txt"); os.symlink("log.txt", "gone.txt")
Path("next.tmp").write_text(Path("atomic.txt").read_text() + "!"); os.replace("next.tmp", "atomic.txt")
shutil.copy2("count.txt", "copied.txt")
subprocess.run([sys.executable, "-c", "open('child.txt', 'x').write('child')"], check=True)
os.makedirs("experiment"); os.system("cp s.py experiment/ && echo shell >> shell.txt")
subprocess.run(["mkdir", "-p", "by/shell"], check=True)
os.rename("vault", "vault-busy"); os.chmod("mode.txt", 0o600 if os.stat("mode.txt").st_mode & 0o077 else 0o400)
open("one-name.txt", "a").write("1"); open("other-name.txt", "a").write("2")
with open("mapped.bin", "r+b") as file: mapped = mmap.mmap(file.fileno(), 0)
mapped[0] += 1; mapped.flush()
for name, journal in (("kept.db", "delete"), ("new.db", "wal")):
    db = sqlite3.connect(name); db.execute(f"pragma journal_mode={journal}")
    db.cursor().execute("create table if not exists t (x)")
    with db: db.execute("insert into t values (1)")
    print(db.execute("select count(*) from t").fetchone())
db.execute("insert into t values (2)")
"""


def project(cwd, script):
    for name in (
        "old/a.txt",
        "cleared/deep/b.txt",
        "log.txt",
        "held.txt",
        "gone.txt",
        "atomic.txt",
        "vault/v.txt",
        "mode.txt",
        "shell.txt",
        "one-name.txt",
        "mapped.bin",
    ):
        (cwd / name).parent.mkdir(parents=True, exist_ok=True)
        (cwd / name).write_text(f"{name} as it was\n")
    (cwd / "count.txt").write_text("1")
    (cwd / "vault").chmod(0o700)
    os.link(cwd / "one-name.txt", cwd / "other-name.txt")
    sqlite3.connect(cwd / "kept.db").execute("create table t (x)").connection.close()
    (cwd / "s.py").write_text(HEAD + script)
    return cwd


def test_every_kind_of_change_is_taken_back_and_kept(tmp_path):
    plain = project(tmp_path / "python", CHANGES + "crash()")
    right = subprocess.check_output([sys.executable, "s.py"], cwd=plain, text=True)
    run, printed = macml_run(project(tmp_path / "ours", CHANGES + "crash()"), "s.py")
    assert (run.exit_status, run.faults) == (0, ["native_crash"]), run.screen
    assert (contents(run.cwd), printed) == (contents(plain), right * 2)
    for name in ("vault-busy", "mode.txt", "one-name.txt", "count.txt"):
        assert (run.cwd / name).stat().st_mode == (plain / name).stat().st_mode
    assert (run.cwd / "one-name.txt").samefile(run.cwd / "other-name.txt")
    aside = contents(run.folder / "set_aside/attempt-1")
    assert (aside["count.txt"], aside["made/deep/new.txt"], aside["child.txt"]) == (b"2", b"new", b"child")
    assert "Not put back" not in run.screen and not (run.folder / ".undo").exists()


def test_a_kill_at_any_point_of_putting_back_loses_nothing(tmp_path, monkeypatch):
    before = contents(project(tmp_path, CHANGES + "raise KeyboardInterrupt"))
    run, _ = macml_run(tmp_path, "s.py")
    written, job = contents(tmp_path), Job("script", {}, "s.py", directory=str(tmp_path))
    story = Story(filter(None, map(e.decode, (run.folder / "events.jsonl").read_text().splitlines())))

    def dies_after_each_new_copy(source, target, **options):
        undo_log.copy_whole(source, target, **options)
        if target not in copied:
            copied.add(target)
            raise KeyboardInterrupt

    copied, kills = set(), 0
    monkeypatch.setattr(restoring, "copy_whole", dies_after_each_new_copy)
    while True:
        try:
            ScriptFiles(job, run.folder, story, lambda event: None).prepare("")
            break
        except KeyboardInterrupt:
            kills += 1
    assert kills > 15 and contents(tmp_path) == before
    aside = contents(run.folder / "set_aside/attempt-1")
    changed = {name: text for name, text in written.items() if text and before.get(name) != text}
    del (
        changed["other-name.txt"],
        changed["new.db-shm"],
    )  # A second name of one file, and SQLite's scratch space.
    assert [name for name, text in changed.items() if aside.get(name) != text] == []


def run_with_a_pause(cwd, script, meanwhile):
    process = start(
        project(cwd, script), "--out=run", "--set=mlflow.enabled=false", "s.py", program="macml-run"
    )
    wait_for(lambda: (cwd / "waiting").exists() or process.poll() is not None)
    meanwhile()
    (cwd / "waiting").unlink()
    return finish(process, cwd)


def append(path, text="theirs\n"):
    with path.open("a") as file:
        file.write(text)


def test_what_another_program_wrote_stays_and_its_backup_is_kept(tmp_path):
    script = """
os.makedirs("made", exist_ok=True); Path("made/mine.txt").write_text("mine")
with open("log.txt", "a") as log: log.write("mine\\n")
held = open("held.txt", "a", buffering=1); held.write("mine\\n")
Path("count.txt").write_text("mine")
if first: Path("next.tmp").write_text("mine"); os.replace("next.tmp", "atomic.txt")
wait_for_the_test(); held.write("mine again\\n"); crash()
"""
    shared = ("log.txt", "held.txt", "made/theirs.txt", "atomic.txt")
    run = run_with_a_pause(tmp_path, script, lambda: [append(tmp_path / name) for name in shared])
    assert run.exit_status == 0 and all("theirs" in (tmp_path / name).read_text() for name in shared)
    assert set(contents(run.folder / "set_aside/attempt-1")) == {"count.txt", "made", "made/mine.txt"}
    assert contents(run.folder / "set_aside/attempt-1-originals") == {
        name: f"{name} as it was\n".encode() for name in ("log.txt", "held.txt", "atomic.txt")
    }
    assert "Not put back: atomic.txt, held.txt, log.txt and 1 more." in run.screen


def add_a_row(path):
    with sqlite3.connect(path) as database:
        database.execute("insert into t values ('theirs')")
    database.close()


PAUSE = "\nwait_for_the_test(); crash()\n"
INSERT = "db = sqlite3.connect('kept.db'); db.execute('insert into t values (1)'); db.commit()"
NEEDED_AGAIN = {
    "read before": (
        "Path('log.txt').write_text(Path('log.txt').read_text() + '!')" + PAUSE,
        "log.txt",
        append,
    ),
    "read later": ("print(1, file=open('log.txt', 'a'))" + PAUSE + "open('log.txt')", "log.txt", append),
    "only read": ("open('log.txt').read()" + PAUSE, "log.txt", append),
    "a database": (INSERT + PAUSE, "kept.db", add_a_row),
    "a folder that is made": ("os.mkdir('out')" + PAUSE, "out", lambda path: append(path / "theirs.txt")),
    "a folder that is tested for": (
        "if not os.path.exists('out'): os.mkdir('out')" + PAUSE,
        "out",
        lambda path: append(path / "theirs.txt"),
    ),
    "saved unheard": (
        "if not os.path.exists('m.bin'): os.system('printf 1 | tee $(echo m).bin'); time.sleep(0.05)" + PAUSE,
        "m.bin",
        id,
    ),
}


@pytest.mark.parametrize("case", mostly_full(NEEDED_AGAIN, "read before", "a database"))
def test_the_run_stops_at_a_file_that_it_reads_and_that_cannot_be_put_back(tmp_path, case):
    script, name, interfere = NEEDED_AGAIN[case]
    run = run_with_a_pause(tmp_path, script + "\nprint('the end')", lambda: interfere(tmp_path / name))
    assert (run.exit_status, "the end" in run.screen) == (1, False), run.screen
    assert f"The script reads {name}," in run.screen and "a new --out" in run.screen
    if case == "read before":
        assert resume(tmp_path).exit_status == 2
        assert f"resume={run.folder} checkpoint.allow_changed_model=true" in run.screen
        run = resume(tmp_path, "checkpoint.allow_changed_model=true")
        assert (run.exit_status, "log.txt" in run.summary["not_checked"][0]) == (0, True), run.screen


@pytest.mark.full
def test_a_folder_that_a_shell_command_has_moved_is_not_taken_away(tmp_path):
    run, _ = macml_run(project(tmp_path, "os.system('mv old moved'); crash()"), "s.py")
    assert ((tmp_path / "moved/a.txt").exists(), "Not put back: moved" in run.screen) == (True, True), (
        run.screen
    )


@pytest.mark.full
def test_a_folder_that_the_user_makes_after_the_script_has_missed_it_stays(tmp_path):
    script = "try: open('plots/loss.txt', 'w')\nexcept OSError: pass" + PAUSE
    assert run_with_a_pause(tmp_path, script, (tmp_path / "plots").mkdir).exit_status == 0
    assert (tmp_path / "plots/loss.txt").exists()


def test_a_folder_that_finder_has_looked_into_is_still_removed(tmp_path):
    script = "os.mkdir('out')" + PAUSE
    run = run_with_a_pause(tmp_path, script, lambda: append(tmp_path / "out/.DS_Store"))
    assert (run.exit_status, "Not put back" in run.screen) == (0, False), run.screen


def test_the_python_environment_and_the_library_folder_are_left_alone(tmp_path):
    home = tmp_path / "home"
    script = """
import site
for folder in (Path(site.getuserbase(), "bin"), Path.home() / "Library/Application Support", Path.home() / "mine"):
    if first: folder.mkdir(parents=True); (folder / "installed").touch()
crash()
"""
    (home / "base").mkdir(parents=True)
    run, _ = macml_run(
        project(home / "project", script), "s.py", HOME=str(home), PYTHONUSERBASE=str(home / "base")
    )
    found = sorted(path.parent.name for path in home.rglob("installed") if run.folder not in path.parents)
    assert (run.faults, found) == (["native_crash"], ["Application Support", "bin"]), run.screen


def test_files_are_put_back_on_a_disk_that_refuses_flags_and_keeps_twins(tmp_path, monkeypatch):
    """On exFAT and SMB, each file has a `._` twin that goes with it."""
    before = contents(
        project(tmp_path, "open('log.txt', 'a').write('1'); os.mkdir('out'); raise KeyboardInterrupt")
    )
    run, _ = macml_run(tmp_path, "s.py")
    for path in [*(run.folder / ".undo").iterdir(), tmp_path / "out/gone"]:
        path.with_name(f"._{path.name}").touch()
    unlink = os.unlink

    def unlink_with_its_twin(path):
        unlink(path)
        if os.path.lexists(twin := path.with_name(f"._{path.name}")):
            unlink(twin)

    def refuse(*_, **__):
        raise OSError(errno.EINVAL, "Invalid argument")

    for module, name, stand_in in [
        (os, "unlink", unlink_with_its_twin),
        (os, "link", refuse),
        (shutil, "copystat", refuse),
    ]:
        monkeypatch.setattr(module, name, stand_in)
    job = Job("script", {}, "s.py", directory=str(tmp_path))
    ScriptFiles(job, run.folder, story_of(run.folder), lambda event: None).prepare("")
    monkeypatch.undo()
    assert contents(tmp_path) == before


def test_a_file_edited_after_a_kill_is_left_alone(tmp_path):
    script = "os.close(os.open('mine.txt', os.O_CREAT)); open('other.txt', 'x'); wait_for_the_test()"
    process = start(
        project(tmp_path, script), "--out=run", "--set=mlflow.enabled=false", "s.py", program="macml-run"
    )
    wait_for((tmp_path / "waiting").exists)
    process.send_signal(signal.SIGKILL)
    process.wait()
    (tmp_path / "mine.txt").write_text("edited")
    os.utime(tmp_path / "mine.txt", (time.time() + 60,) * 2)
    run, _ = macml_run(tmp_path, "s.py")
    assert (run.exit_status, (tmp_path / "mine.txt").read_text()) == (0, "edited"), run.screen
    assert "Not put back: mine.txt." in run.screen


LOOP = """
from macml.callbacks import events as e
from macml.runner.worker.script.running import libraries
send = libraries.present._guard.link.send
print(*(Path(name).read_text() for name in ("last.txt", "steps.txt") if os.path.exists(name)), *Path().glob("late*"))
if first:
    send(e.FitStarted(0, 0, None, 1, None, None, resumable=False))
    steps = open("steps.txt", "w", buffering=1)
    for step in range(1, 7):
        Path("last.txt").write_text(str(step)); steps.write(f"{step}\\n")
        if step <= 4: send(e.ParityChecked(step, 0.0))
        else: Path(f"late{step}").touch()
    send(e.StepsEnded(0, 6, 1.0, {})); crash()
"""


@pytest.mark.parametrize(("long_seconds", "found"), [(0.0, "4 1 2 3 4"), (60.0, "")])
def test_a_long_loop_keeps_its_files_from_before_the_last_check(
    tmp_path, monkeypatch, capfd, long_seconds, found
):
    from macml.runner.cli import run

    monkeypatch.setattr(script_files, "LONG_RUN_SECONDS", long_seconds)
    monkeypatch.chdir(project(tmp_path, LOOP))
    assert run.run(["--out=run", "--set=mlflow.enabled=false", "s.py"]) == 0
    screen = capfd.readouterr()
    assert (screen.out.split(), "before the last passed check" in screen.err) == (found.split(), bool(found))


def test_our_files_give_way_to_the_scripts(tmp_path):
    script = """
os.mkdir("run/steps"); Path("run/Model.keras").touch()  # On a Mac, that is model.keras too.
for name in ("summary.json", "report.html", "steps/one.txt"): Path("run", name).write_text("mine")
"""
    run, _ = macml_run(project(tmp_path, script), "s.py")
    assert {(run.folder / name).read_text() for name in ("summary.json", "report.html", "steps/one.txt")} == {
        "mine"
    }
    assert json.loads((run.folder / "macml-summary.json").read_text())["status"] == "finished"
    assert "is named macml-model.keras" in run.screen
    assert "is named macml-report.html" in run.screen and (run.folder / "macml-report.html").exists()


def test_a_script_may_clear_outputs_and_open_many_files(tmp_path):
    project(
        tmp_path,
        "shutil.rmtree('outputs', ignore_errors=True); print(len([open('s.py') for _ in range(300)]))",
    )
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    done = subprocess.run(
        [command("macml-run"), "--set=mlflow.enabled=false", "s.py"],
        cwd=tmp_path,
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, hard)),
    )
    (folder,) = (tmp_path / "macml-runs").iterdir()
    assert (done.stdout, Run(tmp_path, folder).summary["status"]) == (b"300\n", "finished")


def test_a_slow_child_is_waited_for(tmp_path, monkeypatch):
    from macml.runner.cli import run
    from macml.runner.supervisor import watch

    script = """
import multiprocessing
def upload():
    while "Waiting for its" not in Path("run/events.jsonl").read_text(): time.sleep(0.02)
    time.sleep(1); Path("result.txt").touch()
if __name__ == "__main__": multiprocessing.Process(target=upload).start()
"""
    monkeypatch.setattr(watch, "_EXIT_SECONDS", 0.6)
    monkeypatch.chdir(project(tmp_path, script))
    assert run.run(["--out=run", "--set=mlflow.enabled=false", "s.py"]) == 0
    assert (tmp_path / "result.txt").exists()


@pytest.mark.full
def test_a_script_that_deletes_our_store_costs_one_line(tmp_path):
    script = """
while "Tracked" not in Path("run/events.jsonl").read_text(): time.sleep(0.02)
os.remove("mlflow.db")
"""
    run, _ = macml_run(project(tmp_path, script), "s.py", settings=())
    assert (run.exit_status, "Traceback" in run.screen, "log=run" in run.screen) == (0, False, True), (
        run.screen
    )
