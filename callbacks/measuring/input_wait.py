"""Measures how long steps wait for their batches.

Keras fetches a batch inside the step, where no callback can time it, so this asks TensorFlow's profiler.
"""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path

import tensorflow as tf

_PICOSECONDS = 1e12


class InputWait:
    """Listens from its making until `stop`. Only one profiler can run, so it gives way to the user's."""

    def __init__(self) -> None:
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        with contextlib.suppress(Exception):
            folder = tempfile.TemporaryDirectory(prefix="macml-input-")
            options = tf.profiler.experimental.ProfilerOptions(host_tracer_level=2, device_tracer_level=0)
            tf.profiler.experimental.start(folder.name, options)
            self._folder = folder

    def stop(self) -> float | None:
        """The seconds spent waiting, if they could be measured."""
        if self._folder is None:
            return None
        with contextlib.suppress(Exception), self._folder as folder:
            tf.profiler.experimental.stop()
            return _seconds_waited(next(Path(folder).rglob("*.xplane.pb")))
        return None


def _seconds_waited(profile: Path) -> float:
    from tensorflow.core.profiler.protobuf.xplane_pb2 import XSpace

    waits = []
    for plane in XSpace.FromString(profile.read_bytes()).planes:
        fetches = {key for key, kind in plane.event_metadata.items() if "IteratorGetNext" in kind.name}
        for line in plane.lines:
            for event in line.events:
                if event.metadata_id in fetches:
                    start = line.timestamp_ns * 1000 + event.offset_ps
                    waits.append((start, start + event.duration_ps))
    # One fetch shows as several nested events.
    total = reached = 0
    for start, end in sorted(waits):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total / _PICOSECONDS
