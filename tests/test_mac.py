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


@pytest.mark.parametrize("translated", [None, 0, 1])
def test_sysctl_gives_the_cores_the_chip_and_rosetta(monkeypatch, translated):
    known = {
        b"hw.perflevel0.physicalcpu": struct.pack("<i", 10),
        b"machdep.cpu.brand_string": b"Apple M1 Pro\0",
    }
    known |= {} if translated is None else {b"sysctl.proc_translated": struct.pack("<i", translated)}

    def sysctlbyname(name, value, size, new, new_size):
        if name not in known:
            return -1
        ctypes.memmove(value, known[name].ljust(size._obj.value, b"?"), size._obj.value)
        size._obj.value = len(known[name])
        return 0

    monkeypatch.setattr(machine, "_libc", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert (machine.compute_threads(), machine.stack.__wrapped__()["chip"]) == (10, "Apple M1 Pro")
    assert machine.is_under_rosetta() == (translated == 1)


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
