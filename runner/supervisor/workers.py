"""Hands out workers, and keeps one on standby so that a restart need not wait for TensorFlow's import."""

from __future__ import annotations

import os
from collections.abc import Mapping

import psutil

from macml.callbacks.measuring.system import reading
from macml.runner.policy.plan import Plan
from macml.runner.supervisor.process import EarlyPlan, WorkerProcess

# A standby takes about 400 MB. macOS counts only free and inactive pages as available, which are always few.
_SPARE_MEMORY_BYTES = 1500 << 20


class Workers:
    def __init__(self, *, shares_stdout: bool = False, environment: Mapping[str, str] | None = None) -> None:
        """A script shares our stdout, so that it may be a terminal or take bytes. It also imports Keras itself."""
        # Taken now, before importing MLflow adds switches that are not meant for the user's own calls to it.
        self._environment, self._shares_stdout = {**os.environ, **(environment or {})}, shares_stdout
        self._standby: WorkerProcess | None = None

    def take(self, plan: Plan) -> WorkerProcess:
        standby, self._standby = self._standby, None
        if standby is not None:
            if standby.early == EarlyPlan.of(plan, self._shares_stdout) and standby.return_code is None:
                return standby
            standby.close()
        return self._start(plan)

    def prepare(self, plan: Plan) -> None:
        if self._standby is not None and self._standby.early != EarlyPlan.of(plan, self._shares_stdout):
            self.close()
        memory = reading(psutil.virtual_memory)
        if self._standby is None and memory is not None and memory.available > _SPARE_MEMORY_BYTES:
            self._standby = self._start(plan)

    def _start(self, plan: Plan) -> WorkerProcess:
        return WorkerProcess(EarlyPlan.of(plan, self._shares_stdout), self._environment, self._shares_stdout)

    def close(self) -> None:
        if self._standby is not None:
            self._standby.close()
            self._standby = None
