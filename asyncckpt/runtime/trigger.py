"""A thread on each rank, through which any rank gets all to save at the same step.

When a rank has a reason to save, the threads rendezvous. Each holds its training thread
at the next update boundary, and reports the last one that it passed. All then save at
the first boundary beyond the furthest, which no rank has passed yet. Unless the reason
is a signal, any rank may put the save off instead.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from asyncckpt.distributed import Call, Rendezvous, Timeouts, invitation_key
from asyncckpt.distributed.peers import Peers, job_store
from asyncckpt.errors import CheckpointError, RankError, as_checkpoint_error
from asyncckpt.interrupts import Mutex
from asyncckpt.threads import Flag, Task

_SHORTEST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.1, 5.0


class SaveReason(NamedTuple):
    """Why a rank wants a save now, and why it would put one off."""

    signal: str | None = None
    is_due: bool = False  # by rank 0's clock or budget
    is_behind: bool = False  # after an outage, whatever the budget
    is_busy: bool = False  # with the save before
    # The seconds until this rank's budget allows one. None while it cannot tell, and
    # while the store is down.
    delay: float | None = 0.0

    @property
    def is_wanted(self) -> bool:
        return bool(self.signal) or delay_of([self]) == 0


def delay_of(reasons: list[SaveReason]) -> float | None:
    """The seconds until all ranks can save with no signal, or None if unknown."""
    if any(reason.is_busy for reason in reasons):
        return None
    if any(reason.is_behind for reason in reasons):
        return 0.0
    delays = [reason.delay for reason in reasons if reason.delay is not None]
    if len(delays) == len(reasons) and any(reason.is_due for reason in reasons):
        return max(delays)
    return None


# How often the step has gone back, the step, and how often it has been repeated. A mere
# count of calls would differ for good on a rank where an interrupt had cost one call.
Boundary = tuple[int, int, int]
_Report = tuple[Boundary, SaveReason]
# The boundary to save beyond, the signal, and the seconds by which to put it off.
_Decision = tuple[Boundary, str | None, float | None]


class Boundaries:
    """Follows a rank's update boundaries, and knows at which of them to save."""

    def __init__(self) -> None:
        self.lock = Mutex()  # held while the ranks agree
        self.passed: Boundary = (0, -1, 0)
        # Save at the first boundary beyond each key. The value is the signal, if any.
        self.agreed: dict[Boundary, str | None] = {}

    def agree(self, beyond: Boundary, signal: str | None) -> None:
        self.agreed[beyond] = signal or self.agreed.get(beyond)

    def keep_only_signals(self) -> None:
        self.agreed = {beyond: name for beyond, name in self.agreed.items() if name}

    def advance(self, step: int) -> list[Boundary]:
        """Pass a boundary. Return the keys of ``agreed`` that are due at it."""
        rewinds, last, repeats = self.passed
        self.passed = rewinds + (step < last), step, repeats + 1 if step == last else 0
        return [beyond for beyond in self.agreed if beyond < self.passed]


class SaveTrigger:
    def __init__(
        self,
        peers: Peers,
        channel: str,
        timeouts: Timeouts,
        boundaries: Boundaries,
        reason: Callable[[], SaveReason],
    ) -> None:
        self.peers, self._channel = peers, channel
        self._boundaries, self._reason = boundaries, reason
        self._timeouts = replace(timeouts)
        self._store = job_store()
        self._stopped = Flag()
        self._answered: bytes | None = None
        self._retry_at, self._retry_seconds = 0.0, _SHORTEST_RETRY_SECONDS
        self._affordable_at = 0.0  # by every rank's budget, as of the last rendezvous
        self.error: CheckpointError | None = None
        self._task = Task("asyncckpt-watch", self._run)

    @property
    def has_stopped(self) -> bool:
        return self._stopped.is_set() or self.error is not None

    def start(self) -> None:
        if not self._task.start():
            raise CheckpointError(
                "Cannot start the thread through which the ranks agree when to save. "
                "Raise the job's limit on threads."
            )

    def stop(self) -> None:
        self._stopped.set()
        self._timeouts.hurry(0)
        self._task.cancel()
        self._task.join()

    def _run(self) -> None:
        interval = 0.05 + self.peers.size / 2000  # at most 2,000 requests a second
        try:
            if self.peers.rank == 0:  # An earlier run of the job may have left the key.
                self.peers.client.delete(invitation_key(self._channel))
            while not self._stopped.wait(interval):
                if self._is_called():
                    self._meet()
        except Exception as error:
            self.error = as_checkpoint_error(error)

    def _is_called(self) -> bool:
        client, request = self.peers.client, f"{self._channel}/request"
        reason, now = self._reason(), time.monotonic()
        is_in_debt = now < self._affordable_at and not reason.is_behind
        is_put_off = is_in_debt or now < self._retry_at
        wanted = reason.signal is not None or (reason.is_wanted and not is_put_off)
        if self.peers.rank == 0:
            if asked := client.peek(request):
                client.delete(request)
            return wanted or bool(asked)
        if wanted:
            client.put(request, b"1")
            return True
        seen, self._answered = (
            self._answered,
            client.peek(invitation_key(self._channel)),
        )
        return self._answered not in (None, seen)

    def _meet(self) -> None:
        call, start = Call("maybe_save"), time.monotonic()
        with Rendezvous(self.peers, call, self._timeouts, self._channel) as rendezvous:
            try:
                rendezvous.arrive()
            except RankError:
                overdue = time.monotonic() - start >= self._timeouts.arrival
                if overdue and self._reason().is_wanted:
                    raise
                # A rank has closed its checkpointer. If the reason remains, it is
                # raised again.
                return
            boundaries = self._boundaries
            with boundaries.lock:
                report = boundaries.passed, self._reason()
                reports = rendezvous.gather(report, _Report)
                decision = _decide(reports) if reports else None
                beyond, signal, delay = rendezvous.decide(decision, _Decision)
                if signal or delay == 0:
                    boundaries.agree(beyond, signal)
        self._put_off(0.0 if signal else delay)

    def _put_off(self, seconds: float | None) -> None:
        """Each rendezvous holds training up a little, so ask less and less often."""
        now, retry = time.monotonic(), self._retry_seconds
        if seconds is None:
            self._retry_at = now + retry
            self._retry_seconds = min(2 * retry, _LONGEST_RETRY_SECONDS)
        else:
            self._affordable_at = now + seconds
            self._retry_seconds = _SHORTEST_RETRY_SECONDS


def _decide(reports: list[_Report]) -> _Decision:
    reasons = [reason for _, reason in reports]
    signal = next(filter(None, (reason.signal for reason in reasons)), None)
    return max(passed for passed, _ in reports), signal, delay_of(reasons)
