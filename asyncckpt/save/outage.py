"""What a rank knows of an outage of a run's store, for ``max_outage``.

A save sits an outage out in the background, and commits when the store is back. Only
if training has to wait for it is it given up, and then it is *lost*: an error that is
raised by its ``result()``, or when the program ends without a later commit.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from asyncckpt.log import Pace, duration_text, logger
from asyncckpt.save.pending import Failure
from asyncckpt.storage.health import StoreHealth

_WARNING_GAP_SECONDS = 60.0
# If probes pass and saves do not, attempts to catch up take a tenth of the time.
_REST_FACTOR, _LONGEST_REST_SECONDS = 10, 600.0


class Newest(NamedTuple):
    """The run's newest durable checkpoint, as far as this process knows."""

    step: int
    taken_at: float  # by the monotonic clock

    @property
    def age(self) -> float:
        return max(time.monotonic() - self.taken_at, 0.0)


class Outage:
    """The saves' threads write to it, one at a time. Any thread may read it."""

    def __init__(self, place: str) -> None:
        self._place = place
        self.health = StoreHealth(may_write=True)
        self.newest: Newest | None = None
        self.lost: Failure | None = None  # the latest, unless a commit has come since
        self.lost_step: int | None = None
        self.limit = self.timeout = 0.0  # `max_outage` and `timeout`, of the last save
        self.restart()

    def restart(self) -> None:
        """Count ``max_outage`` from now."""
        self._clock_start = time.monotonic()
        self._since: float | None = None  # when the store first seemed to be down
        self._cause = ""
        self._pace = Pace(-math.inf, _WARNING_GAP_SECONDS)
        self._is_behind = False  # whether training went on while it was down
        self._rest_until = -math.inf
        self._final: Failure | None = None  # the first failure that was not tolerated

    @property
    def tolerated_until(self) -> float:
        return self._clock_start + self.limit

    @property
    def is_overdue(self) -> bool:
        """Whether time is up. A store still gets ``timeout``, as without the option."""
        if (since := self._since) is None:
            return False
        least = since + min(self.timeout, self.limit)
        return time.monotonic() > max(self.tolerated_until, least)

    @property
    def wants_save(self) -> bool:
        """Whether to save now: to catch up, or so that all ranks raise at one step."""
        if self.is_overdue and not (self._final and self._final.raised):
            return True
        is_rested = time.monotonic() >= self._rest_until
        return self._is_behind and is_rested and not self.health.is_silent

    def begin_save(self, limit: float | None, timeout: float) -> None:
        self.limit, self.timeout, self._is_behind = limit or 0.0, timeout, False
        if not (self.lost or self._final or self.health.is_silent):
            self._since = None  # That outage is over, and it cost no save.

    def note_down(self, cause: str, quiet: float = 0.0) -> None:
        """The store is down, and has made no progress for ``quiet`` seconds."""
        if self._since is None:
            self._since = time.monotonic() - quiet
        self._cause, self._is_behind = cause, True
        self._warn()

    def note_given_up(self, cause: str, seconds: float) -> None:
        """This rank's storage ended a save that had run for ``seconds``."""
        self.note_down(cause)
        if not self.health.is_silent:
            rest = min(_REST_FACTOR * seconds, _LONGEST_REST_SECONDS)
            self._rest_until = time.monotonic() + rest

    def note_failure(self, failure: Failure) -> None:
        if self.is_overdue and self._final is None:
            self._final = failure

    def note_commit(self, newest: Newest) -> None:
        if self._since is not None:
            logger.warning(
                "%s is back after %s, and step %d is committed.",
                self._place,
                duration_text(time.monotonic() - self._since),
                newest.step,
            )
        is_behind = self._is_behind
        self.restart()
        self.newest, self._is_behind = newest, is_behind
        self.lost = self.lost_step = None
        self.health.note_commit()

    def remind(self) -> None:
        """Warn again, if that is due. It is for when no save is in flight to do so."""
        if self._since is not None and (self.lost or self.health.is_silent):
            self._warn()

    def describe_newest(self) -> str:
        if newest := self.newest:
            age = duration_text(newest.age)
            return f"The newest checkpoint, of step {newest.step}, is {age} old."
        return "This job has no checkpoint there yet."

    def _warn(self) -> None:
        now, since = time.monotonic(), self._since
        if since is not None and self._pace.is_due(now):
            logger.warning(
                "%s has been down for %s: %s. %s max_outage runs out in %s.",
                self._place,
                duration_text(now - since),
                self._cause,
                self.describe_newest(),
                duration_text(max(self.tolerated_until - now, 0)),
            )
