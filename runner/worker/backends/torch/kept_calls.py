"""Keeps the latest calls that were compared, so that a check can run them again and catch a kernel that has turned."""

from __future__ import annotations

from macml.runner.worker.backends.torch.copied_call import CopiedCall
from macml.runner.worker.backends.torch.op_facts import OpFacts

_MOST_CALLS_OF_AN_OP = 32
_MOST_BYTES = 256 << 20


class KeptCalls:
    """For each op, its latest compared call at each of its latest signatures. Every op keeps at least one."""

    def __init__(self) -> None:
        self._calls: dict[OpFacts, dict[int, CopiedCall]] = {}
        self._bytes = 0

    def of(self, facts: OpFacts) -> list[CopiedCall]:
        """Return the calls of an op that are kept, oldest first."""
        return list(self._calls.get(facts, {}).values())

    def add(self, signature: int, call: CopiedCall) -> None:
        """Keep a call, and drop the oldest ones of the ops that hold the most if there is no room."""
        calls = self._calls.setdefault(call.facts, {})
        if signature in calls:
            self._bytes -= calls.pop(signature).size_in_bytes
        calls[signature] = call
        self._bytes += call.size_in_bytes
        if len(calls) > _MOST_CALLS_OF_AN_OP:
            self._drop_oldest(calls)
        while self._bytes > _MOST_BYTES:
            with_several = [one for one in self._calls.values() if len(one) > 1]
            if not with_several:
                return
            self._drop_oldest(max(with_several, key=_count_bytes))

    def _drop_oldest(self, calls: dict[int, CopiedCall]) -> None:
        """Forget the oldest of one op's calls."""
        self._bytes -= calls.pop(next(iter(calls))).size_in_bytes


def _count_bytes(calls: dict[int, CopiedCall]) -> int:
    """Return the memory that the arguments of these calls hold."""
    return sum(call.size_in_bytes for call in calls.values())
