"""Tells a store that is down from one that is slow.

An upload may show no progress until it ends. So silence only starts a probe, which is a
tiny request: a slow store answers that, and a dead or frozen one does not.
"""

from __future__ import annotations

import math
import secrets
import time

from asyncckpt.errors import StorageError
from asyncckpt.storage.storage import Storage
from asyncckpt.storage.traffic import Traffic
from asyncckpt.threads import Flag, Task

# A probe begins after this long with no progress, and has this long to be answered.
QUIET_SECONDS, ANSWER_SECONDS = 2.0, 3.0
_RETRY_SECONDS = 0.5
_LONGEST_ATTEMPT_SECONDS = 30.0
_MOST_DOUBLINGS = 4


class _Probe:
    """Asks until the store answers. With a ``name`` it writes, and else it lists."""

    def __init__(self, storage: Storage, name: str | None) -> None:
        self.began, self.cause = time.monotonic(), ""
        self.is_answered = False
        self._storage, self._name = storage.watched(Traffic()), name
        self._storage.traffic.watch()
        self._stopped = Flag()
        self.task = Task("asyncckpt-probe", self._run)

    def stop(self) -> None:
        self._stopped.set()
        self._storage.traffic.cancelled = StorageError, "it is no longer needed."
        self.task.cancel()
        self.task.join()

    def _run(self) -> None:
        try:
            while True:
                seconds = 2 * ANSWER_SECONDS + (time.monotonic() - self.began) / 10
                seconds = min(math.ceil(seconds), _LONGEST_ATTEMPT_SECONDS)
                self.cause = self._storage.probe(seconds, self._name)
                if not self.cause or self._stopped.wait(_RETRY_SECONDS):
                    return
        finally:  # After any other error too: the calls themselves will report that.
            self.is_answered = True


class StoreHealth:
    """What one rank knows of a store, from one save to the next.

    While the store is down it holds one probe, and all other calls wait for that.
    """

    def __init__(self, *, may_write: bool) -> None:
        self._name = f".probe-{secrets.token_hex(8)}.tmp" if may_write else None
        self._probe: _Probe | None = None
        self._silent: _Probe | None = None  # the probe that went unanswered
        self._next_probe_at = 0.0
        # How often the store seemed down and then answered. From the second time on,
        # each doubles the time limits, in case our own uploads choke the probe.
        self._recoveries = 0
        self._was_down = False  # at the last check
        self._was_slow = False  # by the shortest limits, since the last commit

    @property
    def is_silent(self) -> bool:
        return self._silent is not None and not self._silent.is_answered

    def check(self, storage: Storage) -> str | None:
        """Return why the store is down, if it is. Call it often, from one thread."""
        traffic, now = storage.traffic, time.monotonic()
        quiet, cause = traffic.quiet_seconds(), traffic.cause()
        factor = 2 ** min(max(self._recoveries - 1, 0), _MOST_DOUBLINGS)
        probe = self._probe
        if probe and probe.is_answered:
            probe = self._probe = None
            self._next_probe_at = now + QUIET_SECONDS
        if probe is None and quiet > QUIET_SECONDS and now > self._next_probe_at:
            # A store may list, and still take no writes.
            probe = self._probe = _Probe(storage, self._name if cause else None)
            if not probe.task.start():
                probe.is_answered = True
        # Both are in units of their shortest time limit.
        unanswered = min(now - probe.began, quiet) / ANSWER_SECONDS if probe else 0.0
        failing = traffic.failing_seconds() / (QUIET_SECONDS + 2 * ANSWER_SECONDS)
        if unanswered > factor:
            self._silent = probe
        traffic.is_paused = self.is_silent
        is_down = traffic.is_paused or failing > factor
        self._was_slow |= max(unanswered, failing) > 1
        self._recoveries += self._was_down and not is_down
        self._was_down = is_down
        if not is_down:
            return None
        return (probe and probe.cause) or cause or "it does not answer"

    def note_commit(self) -> None:
        """Go back to the shortest time limits, unless this save needed longer ones."""
        if not self._was_slow:
            self._recoveries = 0
        self._was_slow, self._silent = False, None

    def stop(self) -> None:
        if self._probe:
            self._probe.stop()
        self._probe = self._silent = None
