"""A thread on each rank through which any one of them gets all to save at one step.

When a rank wants a save, the watchers meet. Each holds its training thread at the next
update boundary and reports how many it has passed, and all save at the highest count
plus one. No rank can be past that yet, so none has to go back.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from asyncckpt.errors import CheckpointError, RankError, as_checkpoint_error
from asyncckpt.ranks import Call, Meeting, Patience, invitation_key
from asyncckpt.ranks.peers import Peers, job_store

# Whether a save is wanted because time is up, and the name of a signal that came.
Wish = tuple[bool, str | None]


class Boundaries:
    """Counts a rank's update boundaries, and knows at which of them to save."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # held while the ranks agree
        self.passed = 0
        self.agreed: dict[int, str | None] = {}  # with the signal, if that was why

    def agree(self, count: int, signal: str | None) -> None:
        self.agreed[count] = signal or self.agreed.get(count)


class Watcher:
    def __init__(
        self,
        peers: Peers,
        channel: str,
        patience: Patience,
        boundaries: Boundaries,
        wish: Callable[[], Wish],
    ) -> None:
        self.peers, self._channel = peers, channel
        self._boundaries, self._wish = boundaries, wish
        self._patience = replace(patience)
        self._store = job_store()
        self._stopped = threading.Event()
        self._answered: bytes | None = None
        self.error: CheckpointError | None = None
        self._thread = threading.Thread(
            target=self._run, name="asyncckpt-watch", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._patience.hurry(0)
        self._thread.join()

    def _run(self) -> None:
        interval = 0.05 + self.peers.size / 2000  # at most 2,000 requests a second
        try:
            if self.peers.rank == 0:  # an earlier incarnation may have left it
                self.peers.board.delete(invitation_key(self._channel))
            while not self._stopped.wait(interval):
                if self._is_called():
                    self._meet()
        except Exception as error:
            self.error = as_checkpoint_error(error)

    def _is_called(self) -> bool:
        board, request = self.peers.board, f"{self._channel}/request"
        wanted = any(self._wish())
        if self.peers.rank == 0:
            if asked := board.peek(request):
                board.delete(request)
            return wanted or bool(asked)
        if wanted:
            board.put(request, b"1")
            return True
        seen, self._answered = self._answered, board.peek(invitation_key(self._channel))
        return self._answered not in (None, seen)

    def _meet(self) -> None:
        call, start = Call("maybe_save"), time.monotonic()
        with Meeting(self.peers, call, self._patience, self._channel) as meeting:
            try:
                meeting.arrive()
            except RankError:
                overdue = time.monotonic() - start >= self._patience.arrival
                if overdue and any(self._wish()):
                    raise
                return  # a rank closed its checkpointer; a wish that stands asks again
            boundaries = self._boundaries
            with boundaries.lock:
                report = boundaries.passed, *self._wish()
                if agreed := meeting.agree(report, _decide):
                    boundaries.agree(*agreed)


def _decide(
    reports: list[tuple[int, bool, str | None]],
) -> tuple[int, str | None] | None:
    counts, timers, signals = zip(*reports, strict=True)
    if not any(timers) and not any(signals):
        return None
    return max(counts) + 1, next(filter(None, signals), None)
