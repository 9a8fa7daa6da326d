"""A deadline for calls that have none: seconds without progress."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TypeVar

from asyncckpt.interrupts import always, finishes_cleanup
from asyncckpt.threads import Task

Result = TypeVar("Result")

_GRACE_SECONDS = 2.0
# Until then an attempt only prepares and fills buffers, which a dead store allows too.
_START_SECONDS = 0.5
_CANCEL_POLL_SECONDS = 0.05


class Stalled(Exception):
    """An attempt made no progress for too long, and was given up."""


class Watchdog:
    """Runs one attempt on a thread of its own while the caller keeps the time.

    A dead network mount, a name look-up and a blocked socket all ignore timeouts, so
    only a second thread can keep a deadline for every back end.
    """

    def __init__(
        self, timeout: float, *, longest: float = 0.0, is_retry: bool = False
    ) -> None:
        self.timeout, self.longest = timeout, max(timeout, longest)
        self.is_retry = is_retry
        self.deadline = timeout  # in seconds from the last progress
        self.moved_at = -math.inf  # when the store last took or gave bytes
        self._began = time.monotonic()
        self._idle_seconds = 0.0
        self._cancel: Callable[[], object] | None = None
        self._given_up = False
        self._task: Task | None = None

    @property
    def running(self) -> bool:
        return self._task is not None and not self._task.is_over

    @property
    def abandoned(self) -> bool:
        """Whether the attempt was given up, and is still running."""
        return self._given_up and self.running

    def moved(self, allow: float = 0.0) -> None:
        """Report progress, and `check`. ``allow`` extends the next wait."""
        self.check()
        self._idle_seconds, self.deadline = 0.0, min(self.timeout + allow, self.longest)
        if (now := time.monotonic()) > self._began + _START_SECONDS:
            self.moved_at = now

    def queued(self) -> None:
        """Report that the attempt is waiting for its turn, and `check`."""
        self.check()
        self._idle_seconds, self._began = 0.0, time.monotonic()

    def check(self) -> None:
        """Raise in an attempt that was given up, to end it."""
        if self._given_up:
            raise Stalled

    def on_give_up(self, cancel: Callable[[], object]) -> None:
        """Name the function that ends what the attempt is about to wait for."""
        self._cancel = cancel
        self.check()

    @finishes_cleanup
    def run(
        self,
        attempt: Callable[[Watchdog], Result],
        is_cancelled: Callable[[], object] | None = None,
    ) -> Result:
        """Return what ``attempt`` returns, or raise its error or `Stalled`."""
        results: list[Result] = []
        errors: list[BaseException] = []

        def work() -> None:
            try:
                results.append(attempt(self))
            except BaseException as error:
                errors.append(error)

        self._task = task = Task("asyncckpt-io", work)
        interval = min(_CANCEL_POLL_SECONDS if is_cancelled else 1.0, self.timeout / 8)
        with always(lambda: self._give_up(task)):
            if not task.start():  # Better no deadline than no save.
                task.run_here()
            while not task.join(interval):
                # Counted, not read from a clock: the time that this process spent
                # suspended, or shut out by the GIL, is not the store's fault.
                self._idle_seconds += interval
                if self._idle_seconds > self.deadline:
                    raise Stalled
                if is_cancelled and is_cancelled():
                    raise Stalled
        if errors:
            raise errors.pop()
        return results[0]

    def _give_up(self, task: Task) -> None:
        """End the attempt, if it has not ended by itself."""
        task.cancel()
        if not task.is_over:
            self._given_up = True
            if self._cancel:
                self._cancel()
            task.join(
                _GRACE_SECONDS
                if self._cancel
                else min(_GRACE_SECONDS, self.timeout / 4)
            )
        self._cancel = None  # It refers to the attempt, and so to the caller's memory.
