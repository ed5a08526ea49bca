"""Which thread is running. Only the main thread's work is guarded."""

from __future__ import annotations

import threading


def is_main_thread() -> bool:
    """Return whether the caller runs on the process's main thread."""
    return threading.current_thread() is threading.main_thread()
