"""The supervisor against scripted workers."""

import errno
import json
import platform
import signal
import subprocess
import sys

import psutil
import pytest

from harness import TESTS, Run, wait_for
from macml.runner import machine
from macml.runner.errors import BadInput
from macml.runner.records.run_folder import locked, stored_job
from macml.runner.supervisor import watch
from macml.runner.supervisor.journal import Journal
from macml.runner.supervisor.process import Workers

COMMAND_BUFFER = "os.write(2, b'Error: command buffer exited with error status.\\n')"


def spans(run):
    return [(attempt["first_step"], attempt["last_step"]) for attempt in run.attempts]


def checkpoints(run):
    return sorted(int(path.stem[-9:]) for path in (run.folder / "checkpoints").iterdir())


def test_a_crash_continues_from_the_last_checkpoint(supervise):
    run = supervise("steps(100); save(); steps(20); os.abort()", "steps(50)")
    assert (run.exit_status, run.faults, spans(run)) == (0, ["native_crash"], [(0, 120), (100, 150)])
    assert "Step 120: the worker crashed" in run.screen
    assert "continuing from step 100." in run.screen
    assert checkpoints(run) == [150]


def test_a_checkpoint_that_was_never_reported_does_not_count(supervise):
    run = supervise("steps(10); save(); steps(10); save(report=False); os.abort()", "steps(1)")
    assert spans(run)[1] == (10, 11)


def test_wrong_numbers_roll_back_to_the_last_committed_step(supervise):
    untrusted = "steps(10); save(trusted=False); " * 4
    run = supervise(f"steps(10); save(); {untrusted} see('wrong_result')", "steps(1)")
    assert (spans(run), run.final_plan) == ([(0, 50), (10, 11)], ("gpu", ["fusion_off"]))


def test_nothing_saved_after_a_failed_command_buffer_counts(supervise):
    run = supervise(f"steps(10); save(); heard('Committed'); {COMMAND_BUFFER}; steps(10); save()", "steps(1)")
    assert (run.faults, spans(run)[1]) == (["command_buffer"], (10, 11))


def test_work_that_held_up_the_display_is_tried_with_the_reported_cure_on_the_gpu(supervise):
    message = b"Error: command buffer exited with error status.\n\tError:\n\tImpacting Interactivity (0e)\n"
    cured = "assert os.environ['AGX_RELAX_CDM_CTXSTORE_TIMEOUT'] == '1'; steps(1)"
    run = supervise(f"steps(10); os.write(2, {message!r}); freeze()", cured)
    assert (run.exit_status, run.faults) == (0, ["command_buffer"])
    assert run.final_plan == ("gpu", ["relax_gpu_timeout"])


def test_a_hang_with_the_gil_held_is_ended_and_its_stacks_are_saved(supervise):
    run = supervise("steps(10); save(); freeze()", "steps(1)", monitor={"hang_seconds": 2})
    assert (run.exit_status, run.faults) == (0, ["hang"])
    assert " in freeze" in (run.folder / "logs" / "attempt-1.log").read_text()


def test_a_leak_loses_no_step(supervise):
    run = supervise("steps(37); see('leak')", "steps(1)")
    assert (spans(run), run.final_plan) == ([(0, 37), (37, 38)], ("gpu", ["recycle"]))


def test_a_kill_near_the_memory_limit_is_no_crash(supervise):
    script = "steps(1); heard('SystemSampled'); os.kill(os.getpid(), 9)"
    assert supervise(script, "", monitor={"memory_limit_mb": 5}).faults == ["out_of_memory"]
    assert supervise(script, "", folder="roomy").faults == ["native_crash"]


def test_without_fallback_it_only_watches(supervise):
    run = supervise(f"steps(5); see('wrong_result'); {COMMAND_BUFFER}; steps(5)", fallback={"enabled": False})
    assert (run.exit_status, spans(run)) == (0, [(0, 10)])
    assert "scripted wrong_result. Going on." in run.screen
    assert supervise("os.abort()", folder="crash", fallback={"enabled": False}).exit_status == 1


def test_a_move_that_was_slower_is_undone(supervise):
    run = supervise("steps(5, 1.0); see('slow', seconds_per_step=1.0)", "steps(5, 3.0); obey()", "steps(1)")
    assert [attempt["device"] for attempt in run.attempts] == ["gpu", "cpu", "gpu"]
    assert "Moving back to the GPU" in run.screen


def test_a_move_to_the_cpu_states_its_eta_or_stops_at_the_users_limit(supervise):
    crash = "steps(5, 0.1); os.abort()"
    run = supervise(crash, crash, "steps(5, 1.0)", fallback={"remember": False})
    assert "against 0.1 s on the GPU. About 27.8 h to go." in run.screen
    run = supervise(crash, crash, "steps(5, 1.0); obey()", folder="limit", fallback={"max_slowdown": 3})
    assert (run.exit_status, checkpoints(run)) == (1, [5])
    assert "10.0x slower" in run.screen


@pytest.mark.parametrize(
    ("macos", "has_it", "hints"), [("14.5", False, 1), ("13.6", False, 0), ("", False, 0), ("14.5", True, 0)]
)
def test_a_long_run_on_the_cpu_of_a_mac_is_told_of_mlx(supervise, monkeypatch, macos, has_it, hints):
    monkeypatch.setattr(platform, "mac_ver", lambda: (macos, ("", "", ""), "arm64"))
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(machine, "has_mlx", lambda: has_it)
    monkeypatch.setattr(machine, "stack", dict)
    run = supervise("steps(5, 0.1); see('unchecked')", "steps(5, 1.0)")
    assert (run.final_plan[0], run.screen.count("pip install '.[mlx]'")) == ("cpu", hints)


def test_spam_does_not_block_the_worker_and_prints_get_through(supervise):
    spam = "[os.write(2, b'Failed to get CPU frequency: 0 Hz\\n' * 1000) for _ in range(1000)]"
    run = supervise(f"{spam}; print('[bold]mine[/bold]'); steps(1)")
    assert "[bold]mine[/bold]" in run.screen
    assert "frequency" not in run.screen
    assert (run.folder / "logs" / "attempt-1.log").stat().st_size < 1000


@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 143)])
def test_a_signal_saves_and_exits_and_resume_goes_on(supervise, name, status):
    scripts = (f"steps(7); heard('StepsEnded'); os.kill(os.getppid(), signal.{name}); obey()", "steps(3)")
    run = supervise(*scripts)
    assert (run.exit_status, run.summary["status"], checkpoints(run)) == (status, "interrupted", [7])
    assert "macml-train resume=run" in run.screen
    assert spans(supervise(*scripts, resume=True)) == [(0, 7), (7, 10)]


def test_a_second_ctrl_c_does_not_wait(supervise):
    told = "\nwhile not link.told_to_stop: pass\n"
    ctrl_c = "os.kill(os.getppid(), signal.SIGINT)"
    assert supervise(f"steps(1); heard('StepsEnded'); {ctrl_c}{told}{ctrl_c}; freeze()").exit_status == 130


def test_no_worker_outlives_a_killed_supervisor_even_with_the_gil_held(tmp_path):
    program = (
        "import pathlib, scripted_worker\n"
        "from macml.runner import launch\n"
        "from macml.runner.records.job import Job, Settings\n"
        "from macml.runner.supervisor import process\n"
        "process._START = scripted_worker.START\n"
        "settings = Settings.from_config({'mlflow': {'enabled': False}})\n"
        f"launch.run(Job('x', {{'scripts': ['freeze()']}}, 'x', settings), pathlib.Path({str(tmp_path)!r}))"
    )
    supervisor = subprocess.Popen([sys.executable, "-c", program], cwd=TESTS)
    worker = psutil.Process(
        int(wait_for(lambda: (tmp_path / "frozen").exists() and (tmp_path / "frozen").read_text()))
    )
    supervisor.send_signal(signal.SIGKILL)
    supervisor.wait()

    def is_gone():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_for(is_gone)
    assert Run(tmp_path, tmp_path).summary["status"] == "running"


def test_two_supervisors_cannot_share_a_folder(supervise, tmp_path):
    supervise("steps(1)")
    with pytest.raises(BadInput, match="holds another run"):
        supervise("steps(1)")
    with locked(tmp_path / "run"), pytest.raises(BadInput, match="in use"):
        supervise("steps(1)", resume=True)


def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_stays(supervise, monkeypatch):
    write = Journal._write

    def fill_up(journal, line, event):
        if getattr(event, "first", 0) >= 15:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(journal, line, event)

    monkeypatch.setattr(Journal, "_write", fill_up)
    run = supervise("steps(10); save(); steps(10); freeze()")
    assert (run.exit_status, run.summary["status"], checkpoints(run)) == (1, "failed", [10])
    assert run.screen.strip().endswith(
        "the disk is full. The checkpoint at step 10 is whole. Make room, then resume."
    )


def test_a_torn_last_event_does_not_stop_a_resume(supervise):
    scripts = ("steps(10); save(); os._exit(3)", "steps(1)")
    run = supervise(*scripts)
    assert run.faults == ["user_error"]
    with (run.folder / "events.jsonl").open("a") as events:
        events.write('{"event":"StepsEn')
    assert spans(supervise(*scripts, resume=True)) == [(0, 10), (10, 11)]
    assert len(run.events("RunStarted")) == 2


def test_an_error_mended_before_a_resume_is_not_taken_for_the_gpus_later_fault(supervise):
    script = (
        "attempt == 1 and fail('a typo'); plan.device == 'gpu' and see('wrong_result');"
        " steps(10); fail('another typo')"
    )
    assert supervise(script).faults == ["user_error"]
    run = supervise(script, resume=True)
    assert (run.faults[-2:], run.final_plan[0]) == (["wrong_result", "user_error"], "cpu")
    assert "another typo" in run.screen.lower()
    assert "fails the same way" not in run.screen


def test_a_folder_from_a_later_release_says_so(tmp_path):
    (tmp_path / "job.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(BadInput, match="Upgrade"):
        stored_job(tmp_path)


def test_the_last_allowed_restart_goes_to_the_cpu(supervise):
    run = supervise(
        "steps(5); save(); see('leak')", fallback={"max_restarts": 3}, monitor={"memory_limit_mb": 9999}
    )
    assert [attempt["remedies"] for attempt in run.attempts] == [[], ["recycle"], ["recycle"], ["cpu"]]
    assert (run.exit_status, "fallback.max_restarts=3" in run.screen) == (1, True)


def test_the_standby_suits_the_plan_that_was_applied(supervise, monkeypatch):
    prepared = []
    monkeypatch.setattr(watch, "_STANDBY_AFTER_SECONDS", -1)
    monkeypatch.setattr(Workers, "prepare", lambda self, plan: prepared.append(plan.device))
    supervise("link.send(e.PlanApplied('cpu', (), {'keras': '3.0'}, 1)); steps(1, seconds=1)")
    assert prepared == ["cpu"]
