"""The Mac-only code, against stand-ins that answer in the formats that Apple documents."""

import ctypes
import errno
import os
import struct
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from macml.callbacks.measuring import footprint
from macml.runner import machine
from macml.runner.records import files
from macml.runner.records.job import Job, Settings
from macml.runner.supervisor.starting import opening_plan


@pytest.fixture(autouse=True)
def on_a_mac(monkeypatch):
    for module in (footprint, machine):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin", path=sys.path))
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)


def test_memory_is_the_phys_footprint_of_rusage_info_v0(monkeypatch):
    def proc_pid_rusage(pid, flavor, buffer):
        # The uuid; five counters; wired, resident and footprint; the times of start and exit.
        record = struct.pack("16s10Q", b"uuid", 1, 2, 3, 4, 5, 6, 300 << 20, 700 << 20, 9, 0)
        assert (flavor, ctypes.sizeof(buffer)) == (0, len(record))
        ctypes.memmove(buffer, record, len(record))
        return 0 if pid == 42 else -1

    monkeypatch.setattr(footprint, "_libproc", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert (footprint.footprint_mb(42), footprint.footprint_mb(43)) == (700, None)


def answer_sysctl(monkeypatch, **answers):
    known = {
        name.encode(): struct.pack("<i", value) if isinstance(value, int) else value.encode() + b"\0"
        for name, value in answers.items()
    }

    def sysctlbyname(name, value, size, new, new_size):
        if name not in known:
            return -1
        ctypes.memmove(value, known[name].ljust(size._obj.value, b"?"), size._obj.value)
        size._obj.value = len(known[name])
        return 0

    monkeypatch.setattr(machine, "_libc", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))


@pytest.mark.parametrize(
    ("chip", "levels", "threads"),
    [
        ("Apple M1 Pro", {"Performance": 8, "Efficiency": 2}, 8),
        ("Apple M5", {"Super": 4, "Efficiency": 6}, 4),
        ("Apple M5 Max", {"Super": 6, "Performance": 12}, 18),
    ],
)
def test_every_core_gets_a_thread_but_the_efficiency_ones(monkeypatch, chip, levels, threads):
    answers = {"hw.nperflevels": len(levels), "machdep.cpu.brand_string": chip}
    for level, (name, cores) in enumerate(levels.items()):
        answers |= {f"hw.perflevel{level}.name": name, f"hw.perflevel{level}.physicalcpu": cores}
    answer_sysctl(monkeypatch, **answers)
    assert (machine.compute_threads(), machine.stack.__wrapped__()["chip"]) == (threads, chip)


@pytest.mark.parametrize("translated", [None, 0, 1])
def test_a_run_under_rosetta_is_told_how_to_get_another_python(monkeypatch, translated):
    answer_sysctl(monkeypatch, **{} if translated is None else {"sysctl.proc_translated": translated})
    opening_plan(Job("train", {}, "a job", Settings(device="cpu")), (notices := []).append)
    assert ["macos-aarch64" in notice.text for notice in notices] == [True] * (translated == 1)


def test_a_sysctl_that_cannot_be_called_only_leaves_facts_out(monkeypatch):
    monkeypatch.setattr(machine, "_libc", mock.Mock(side_effect=OSError("no such library")))
    assert (machine.compute_threads() >= 1, machine.is_under_rosetta()) == (True, False)


@pytest.mark.parametrize("refusal", [None, OSError(errno.ENOTSUP, "on a network volume")])
def test_a_checkpoint_is_flushed_past_the_drives_cache_where_that_can_be_done(monkeypatch, refusal):
    monkeypatch.setattr(
        files, "fcntl", fcntl := SimpleNamespace(F_FULLFSYNC=51, fcntl=mock.Mock(side_effect=refusal))
    )
    monkeypatch.setattr(os, "fsync", fsync := mock.Mock())
    files.flush_the_drive(7)
    assert (fcntl.fcntl.call_args, fsync.called) == (mock.call(7, 51), refusal is not None)


def test_the_plugin_is_found_where_its_wheel_puts_it(monkeypatch, tmp_path):
    folder = tmp_path / "site-packages" / "tensorflow-plugins"
    folder.mkdir(parents=True)
    for name in ("__init__.py", "libmetal_plugin.dylib"):
        (folder / name).touch()
    monkeypatch.setattr(machine.sys, "path", [str(folder.parent)])
    assert machine.plugins() == [folder / "libmetal_plugin.dylib"]


def test_caffeinate_lasts_as_long_as_the_run(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", popen := mock.Mock())
    with machine.kept_awake():
        assert popen.call_args.args[0] == ["/usr/bin/caffeinate", "-i", "-w", str(os.getpid())]
        assert popen.return_value.method_calls == []
    assert popen.return_value.method_calls == [mock.call.terminate(), mock.call.wait()]
