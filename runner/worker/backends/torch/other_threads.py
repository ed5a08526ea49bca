"""Notices when another thread than the main one computes on the GPU, where no check or checkpoint could follow it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from macml.callbacks.patching import wrap
from macml.runner.worker.backends.torch.op_facts import facts_of, only_transfers, signature_of
from macml.runner.worker.backends.torch.watcher import EveryOp


class OtherThreads(EveryOp):
    """Calls a function when a thread does arithmetic on the GPU. Moving a batch there, or reading a loss, is none."""

    def __init__(self, on_gpu_work: Callable[[], None]) -> None:
        super().__init__()
        self._on_gpu_work = on_gpu_work

    def install(self) -> None:
        """Watch every thread that is started from now on."""
        wrap(threading.Thread, "_bootstrap_inner", self._run_thread)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the calling thread inside the block, unless it is watched already or runs a backward pass."""
        if torch._C._len_torch_dispatch_stack() or torch._C._current_graph_task_id() != -1:
            yield
            return
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Run one op, after reporting it if it computes on the GPU."""
        kwargs = kwargs or {}
        facts = facts_of(op) if hasattr(op, "_schema") else None
        if facts is not None and facts.is_comparable and not facts.is_view:
            arguments = facts.name_arguments(args, kwargs)
            if signature_of(facts, arguments) is not None and not only_transfers(facts, arguments):
                self._on_gpu_work()
        return op(*args, **kwargs)

    def _run_thread(self, stock: Callable[[threading.Thread], None], thread: threading.Thread) -> None:
        """Run the whole life of a thread with its ops watched."""
        with self.watching():
            stock(thread)
