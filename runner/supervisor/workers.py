"""Hands out workers, and keeps one on standby so that a restart need not wait for TensorFlow's import."""

from __future__ import annotations

import psutil

from macml.runner.policy.plan import Plan
from macml.runner.supervisor.process import Launch, WorkerProcess

_SPARE_MEMORY_BYTES = 3 << 30


class Workers:
    def __init__(self) -> None:
        self._standby: WorkerProcess | None = None

    def take(self, plan: Plan) -> WorkerProcess:
        standby, self._standby = self._standby, None
        if standby is not None:
            if standby.launch == Launch.of(plan) and standby.return_code is None:
                return standby
            standby.close()
        return WorkerProcess(Launch.of(plan))

    def prepare(self, plan: Plan) -> None:
        if self._standby is None and psutil.virtual_memory().available > _SPARE_MEMORY_BYTES:
            self._standby = WorkerProcess(Launch.of(plan))

    def close(self) -> None:
        if self._standby is not None:
            self._standby.close()
            self._standby = None
