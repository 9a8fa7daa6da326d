"""The storage calls of one save or load, for another thread to watch and to end."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

from asyncckpt.errors import StorageError
from asyncckpt.storage.watchdog import Watchdog


@dataclass(eq=False)
class Request:
    """One call of `Storage`, through all of its attempts."""

    began: float = field(default_factory=time.monotonic)
    failed_at: float | None = None  # for the first time
    refused_at: float | None = None  # the same, not counting an early stall
    cause: str = ""  # of the latest failure
    attempt: Watchdog | None = None


class Traffic:
    """The calls keep this up to date. Left as it is, it changes nothing for them."""

    def __init__(self) -> None:
        self.requests: set[Request] = set()
        self._progress_at = -math.inf
        self.given_up_for = ""  # the cause, once a call has ended with an `OutageError`
        # The watcher sets the rest.
        self.is_watched = False  # then a cancellation ends attempts promptly
        self.retry_until = -math.inf  # for faults that may pass, whatever the timeout
        self.is_paused = False  # then no attempt begins
        self.cancelled: tuple[type[StorageError], str] | None = None  # class and reason

    @property
    def waits_out_outages(self) -> bool:
        return time.monotonic() < self.retry_until

    def note_answer(self) -> None:
        self._progress_at = time.monotonic()

    def quiet_seconds(self) -> float:
        """For how long calls have been waiting with no sign of progress."""
        requests = self.requests.copy()
        began = min((request.began for request in requests), default=math.inf)
        return self._seconds_since(began, requests)

    def failing_seconds(self) -> float:
        """For how long every call has been failing, with no sign of progress."""
        requests = self.requests.copy()
        since = max((r.refused_at or math.inf for r in requests), default=math.inf)
        return self._seconds_since(since, requests)

    def cause(self) -> str:
        """Why a call that is still going on last failed, if one has."""
        return max((request.cause for request in self.requests.copy()), default="")

    def end(self) -> None:
        """Let later calls go their usual way. A `Checkpoint` keeps its storage."""
        self.is_watched = self.is_paused = False
        self.retry_until, self.cancelled = -math.inf, None

    def watch(self, retry_until: float = -math.inf) -> None:
        self.is_watched, self.retry_until = True, retry_until

    def _seconds_since(self, start: float, requests: set[Request]) -> float:
        for request in requests:
            if attempt := request.attempt:
                self._progress_at = max(self._progress_at, attempt.moved_at)
        return max(time.monotonic() - max(start, self._progress_at), 0.0)
