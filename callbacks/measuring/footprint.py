"""How much memory a process holds, as its system counts it. No Keras here."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
from pathlib import Path

import psutil

from macml.callbacks.measuring.system import reading

_MB = 1 << 20
# Metal's buffer cache may take a third of RAM before it levels off, and that is no leak.
_SHARE_OF_RAM = 0.75
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def footprint_mb(pid: int) -> float | None:
    """Return the megabytes of memory that the system charges to a process, or None once it is gone."""
    read = {"darwin": _phys_footprint, "linux": _resident_and_swapped}.get(sys.platform, _resident)
    size = reading(lambda: read(pid))
    return size / _MB if size else None


def default_limit_mb() -> float:
    """Return the megabytes that one process may hold: most of the machine's memory, or of its container's."""
    total = reading(lambda: os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) or math.inf
    for path in _CGROUP_LIMITS:
        try:
            total = min(total, int(Path(path).read_text()))
        except (OSError, ValueError):
            continue
    return _SHARE_OF_RAM * total / _MB


@functools.cache
def _libproc() -> ctypes.CDLL:
    """Load macOS's libproc, once."""
    return ctypes.CDLL("/usr/lib/libproc.dylib")


def _phys_footprint(pid: int) -> int:
    """Return a process's physical footprint in bytes on macOS, or 0 if it cannot be read."""
    # RSS leaves out compressed pages and can miss Metal's buffers. This is `rusage_info_v0`.
    usage = (ctypes.c_uint64 * 12)()
    failed = _libproc().proc_pid_rusage(pid, 0, usage)
    return 0 if failed else usage[9]


def _resident_and_swapped(pid: int) -> int:
    """Return the bytes of a Linux process that are resident or swapped out."""
    lines = Path(f"/proc/{pid}/status").read_bytes().splitlines()
    return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith((b"VmRSS:", b"VmSwap:")))


def _resident(pid: int) -> int:
    """Return the bytes of a process that are resident in memory."""
    return psutil.Process(pid).memory_info().rss
