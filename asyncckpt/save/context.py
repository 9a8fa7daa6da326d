"""What a call of ``save`` works with, and what a process keeps from one to the next."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from asyncckpt.data import Positions
from asyncckpt.distributed import Timeouts
from asyncckpt.distributed.peers import Peers
from asyncckpt.load.checkpoint import Checkpoint
from asyncckpt.metrics import Metrics
from asyncckpt.save.attachments import LateFiles
from asyncckpt.save.history import History
from asyncckpt.save.outage import Outage
from asyncckpt.save.pending import Failure
from asyncckpt.save.plan import Planner
from asyncckpt.save.retention import Retention
from asyncckpt.save.task import SaveTask
from asyncckpt.state.job import Fence, PartialLoads
from asyncckpt.state.sources import Source
from asyncckpt.storage import Storage
from asyncckpt.tier.state import Tier

# After an error other ranks may never come, and torchrun kills us within 30 s.
HURRIED_SECONDS = 20.0


@dataclass(frozen=True)
class SaveOptions:
    retention: Retention
    overlap: bool = False
    run_hooks: bool = False
    on_commit: Callable[[Checkpoint], object] | None = None
    host_memory: int | None = None  # bytes
    late_files: LateFiles | None = None
    max_outage: float | None = None  # seconds
    is_last: bool = False  # then even a window waits for a store that is down


@dataclass
class SaveContext:
    """All that one call of ``save`` works with."""

    source: Source
    positions: Positions
    storage: Storage
    peers: Peers
    timeouts: Timeouts
    options: SaveOptions
    saves: Saves
    all_saves: list[Saves]  # of every run in this process
    partial_loads: PartialLoads
    tier: Tier | None = None
    # With a tier, a run has two series of saves, and ``saves`` is this one's.
    other_saves: Saves | None = None
    is_local_only: bool = False


class Saves:
    """What a process keeps from one save to a run to the next.

    Those that stay in the local tier have their own, ``beside`` that of the others.
    """

    def __init__(self, place: str, beside: Saves | None = None) -> None:
        self.outage = Outage(place)
        self.history: History = beside.history if beside else History()
        self.planner: Planner = beside.planner if beside else Planner()
        self.latest: SaveTask | None = None
        self.fence: Fence | None = None
        self.metrics: Metrics = {}  # of the latest commit or load
        self.last_failed = False  # then the wait at exit is short
        self._failures: list[Failure] = []

    def add_failure(self, failure: Failure) -> None:
        self._failures.append(failure)
        self.last_failed = True

    def unreported_failures(self, *, with_lost: bool = False) -> list[Failure]:
        """``with_lost`` adds a save that was lost, if none has committed since."""
        for failure in self._failures[:]:
            if failure.raised:
                self._failures.remove(failure)
        lost = self.outage.lost
        if with_lost and lost and not lost.raised:
            return [*self._failures, lost]
        return self._failures[:]

    def recheck_failures(self) -> list[Failure]:
        """Return unreported failures. Only these shorten the wait at exit."""
        failures = self.unreported_failures()
        self.last_failed = bool(failures)
        return failures

    def join(
        self,
        call: str,
        *,
        hurried: bool = False,
        give_up_after: float = math.inf,
        is_stall: bool = False,
    ) -> None:
        """Block until no save is in flight. Raise none of their errors.

        One that is sitting out an outage is given up after ``give_up_after`` seconds.
        """
        if self.latest:
            if hurried:
                self.latest.hurry(HURRIED_SECONDS)
                give_up_after = HURRIED_SECONDS
            self.latest.join(call, give_up_after, is_stall=is_stall)

    @property
    def staging_bytes(self) -> int:
        """The host memory that the save in flight holds."""
        stager = self.latest and self.latest.stager
        return buffer.nbytes if stager and (buffer := stager.buffer) else 0

    def remove_fence(self) -> None:
        """Call this on the training thread, once the copy is over."""
        if self.fence:
            self.fence.remove()
            self.fence = None
