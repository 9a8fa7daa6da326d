"""A thread beside each save. It explains long waits, and acts on an outage."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from asyncckpt.distributed import Rendezvous
from asyncckpt.distributed.calls import ranks_text
from asyncckpt.distributed.peers import Peers
from asyncckpt.errors import CommitUnknownError, OutageError, RankError, StorageError
from asyncckpt.log import duration_text, logger
from asyncckpt.save.outage import Outage
from asyncckpt.save.status import SaveStatus
from asyncckpt.storage import Storage
from asyncckpt.storage.traffic import Traffic
from asyncckpt.threads import Flag, Task

_IDLE_SECONDS, _WATCH_SECONDS, _DOWN_SECONDS = 0.5, 0.1, 0.02
_POLLS_A_SECOND = 1000  # of the c10d store, by all ranks together
_MOVING_SECONDS = 5.0


class SaveMonitor:
    """The save must make its calls through ``storage``. Use it on the save's thread."""

    def __init__(
        self, step: int, status: SaveStatus, storage: Storage, peers: Peers
    ) -> None:
        self._step, self._status, self._peers = step, status, peers
        self._traffic = Traffic()
        self.storage = storage.watched(self._traffic)
        self.is_committed = False  # then all that is left can be left to the next save
        self._lock = threading.Lock()  # held while the next two are in use
        self._rendezvous: Rendezvous | None = None
        self._outage: Outage | None = None
        self._last: Rendezvous | None = None
        self._pause = _IDLE_SECONDS
        self._poll_at = 0.0
        self._wakeup, self._is_stopped = Flag(), False
        self._task = Task("asyncckpt-monitor", self._run)

    def start(self) -> None:
        self._task.start()

    def stop(self) -> None:
        self._is_stopped = True
        self._wakeup.set()
        self._task.cancel()
        self._task.join()

    @contextmanager
    def watching(self, rendezvous: Rendezvous) -> Iterator[None]:
        self._rendezvous = self._last = rendezvous
        try:
            yield
        finally:
            with self._lock:
                self._rendezvous = self._outage = None
                self._traffic.end()

    def sit_out_outages(self, outage: Outage) -> None:
        """Call it inside `watching`, once all ranks have arrived."""
        if self._task.is_started:  # or nothing would end the wait
            self._traffic.is_paused = outage.health.is_silent
            self._traffic.watch(retry_until=outage.tolerated_until)
            self._outage = outage
            wakeup, self._wakeup = self._wakeup, Flag()
            wakeup.set()

    def agreed_error(self, own: BaseException) -> BaseException:
        """Return the error to report, which is an outage on all ranks or on none.

        Ranks that fail at the same time have each raised their own.
        """
        shared = self._last.shared_error if self._last else None
        if self._peers.size == 1 or isinstance(own, OutageError) == isinstance(
            shared, OutageError
        ):
            return own
        if isinstance(shared, OutageError):
            logger.error("[rank %d] Beside the outage: %s", self._peers.rank, own)
        # With no verdict, the other ranks cannot be known to go on.
        is_unknown = isinstance(own, CommitUnknownError)
        return shared or (CommitUnknownError if is_unknown else StorageError)(str(own))

    def _run(self) -> None:
        try:
            while not self._is_stopped:
                wakeup = self._wakeup
                with self._lock, suppress(RankError):  # The save itself reports that.
                    self._pause = _IDLE_SECONDS
                    if self._outage and self._rendezvous:
                        self._check_store(self._outage, self._rendezvous)
                    self._log_long_waits()
                if not self._is_stopped:
                    wakeup.wait(self._pause)
        finally:
            self._traffic.end()

    def _check_store(self, outage: Outage, rendezvous: Rendezvous) -> None:
        traffic, cause = self._traffic, outage.health.check(self.storage)
        self._pause = _DOWN_SECONDS if cause else _WATCH_SECONDS
        is_blocking = self._status.blocks_training
        if cause and traffic.requests and not traffic.cancelled:
            outage.note_down(cause, traffic.quiet_seconds())
            down = f"the store is down ({cause})"
            if self.is_committed:
                traffic.cancelled = StorageError, f"{down}."
            elif outage.is_overdue:
                traffic.cancelled = (
                    StorageError,
                    f"{down}, and nothing has been committed for max_outage "
                    f"({duration_text(outage.limit)}). {outage.describe_newest()} "
                    "Check the store and the way to it, or raise max_outage.",
                )
            elif is_blocking or self._is_needed_elsewhere(rendezvous):
                traffic.given_up_for = cause
                traffic.cancelled = (
                    OutageError,
                    f"{down}, and the program could not wait for step {self._step}. "
                    "Save again: a second save of the same step waits for the store.",
                )
        rendezvous.report_blocked(is_blocking)

    def _is_needed_elsewhere(self, rendezvous: Rendezvous) -> bool:
        if (now := time.monotonic()) < self._poll_at:
            return False
        if self._peers.rank:
            self._poll_at = now + self._peers.size / _POLLS_A_SECOND
        return rendezvous.is_needed_soon()

    def _log_long_waits(self) -> None:
        now = time.monotonic()
        for wait in self._status.waits.copy():
            if wait.pace.is_due(now):
                logger.warning(
                    "[rank %d] %s has waited %s for the save of step %d, which is %s.",
                    self._peers.rank,
                    wait.call,
                    duration_text(now - wait.since),
                    self._step,
                    self._cause(),
                )

    def _cause(self) -> str:
        stage, traffic = self._status.stage, self._traffic
        if traffic.requests:
            place, quiet = self.storage.location, traffic.quiet_seconds()
            if quiet < _MOVING_SECONDS and not traffic.cause():
                return f"{stage} in {place}, where bytes are moving"
            cause = f" ({traffic.cause()})" if traffic.cause() else ""
            return (
                f"{stage} in {place}, where no request has shown progress for "
                f"{duration_text(quiet)}{cause}"
            )
        try:
            ranks = self._rendezvous.awaited_ranks() if self._rendezvous else []
        except RankError:
            return f"{stage}, and gets no answer from the job's c10d store"
        return f"{stage}, and waiting for {ranks_text(ranks)}" if ranks else stage
