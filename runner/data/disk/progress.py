"""Progress of slow loading, as whole lines: they pass through the supervisor, and read well in a log."""

from __future__ import annotations

import sys
import time

QUIET_SECONDS = 2.0
WIDTH = 20


class Progress:
    """A progress bar that prints a line at most every tenth of the work, and none for work that ends quickly."""

    def __init__(self, label: str, total: int) -> None:
        """Start with none of `total` done, and print nothing yet."""
        self._label = label
        self._total = total
        self._done = self._tenths = 0
        self._spoke = time.monotonic()

    def advance(self, amount: int) -> None:
        """Add `amount` to the work done, and print a line to stderr if one is due."""
        self._done += amount
        share = min(1.0, self._done / self._total) if self._total else 0.0
        if int(share * 10) > self._tenths and time.monotonic() - self._spoke > QUIET_SECONDS:
            self._tenths = int(share * 10)
            self._spoke = time.monotonic()
            print(f"{self._label} [{'#' * int(share * WIDTH):<{WIDTH}}] {share:.0%}", file=sys.stderr)
