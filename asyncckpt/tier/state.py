"""What a process keeps of its local tier from one call to the next."""

from __future__ import annotations

import logging
import math
import secrets
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from asyncckpt.distributed import Rendezvous
from asyncckpt.format import hashes
from asyncckpt.format.names import Attempt
from asyncckpt.log import Pace, logger, size_text
from asyncckpt.metrics import Metrics
from asyncckpt.staging import host_memory
from asyncckpt.staging.spare import SpareBuffers
from asyncckpt.storage import Location
from asyncckpt.tier.errors import TIER_ERRORS
from asyncckpt.tier.exchange import Exchange
from asyncckpt.tier.folder import NodeFolder, location_for
from asyncckpt.tier.placement import Node, Placement, nodes_of

# On a node: the newest complete one, the one being written, and one that is draining.
MOST_CHECKPOINTS = 3
# The run can stand in for the tier, so a node that is silent is not waited for long.
_LONGEST_TIMEOUT, _TIMEOUT_AFTER_SIGNAL = 30.0, 5.0
_WARNING_GAP_SECONDS = 60.0
_REST_FACTOR, _SLOW_SECONDS = 10, 1.0


@dataclass
class FirstFault:
    """Catches the tier's faults, and keeps the first one's text."""

    first: str = ""
    # A fault that takes long to show is not tried again at once.
    rest_until: float = -math.inf

    def reset(self) -> None:
        if time.monotonic() >= self.rest_until:
            self.first = ""

    @contextmanager
    def catching(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except TIER_ERRORS as error:
            self.first, now = self.first or str(error), time.monotonic()
            if now - started > _SLOW_SECONDS:
                self.rest_until = now + _REST_FACTOR * (now - started)


class Descent:
    """Rank 0's record of the saves to the run that the job's state descends from."""

    def __init__(self, committed: Attempt | None = None) -> None:
        self.lineage = committed.lineage if committed else ""
        self.committed = committed and committed.identity  # A drain's thread sets it.
        self._begun = [self.committed] if self.committed else []

    def begin(self, attempt: Attempt) -> None:
        self.lineage = attempt.lineage
        self._begun.append(attempt.identity)

    def follows(self) -> list[str]:
        """The last that was committed, and all that were begun since."""
        if (committed := self.committed) in self._begun:
            del self._begun[: self._begun.index(committed)]
        return self._begun[:]


class Tier:
    """One run's local tier. A drain may use it beside one other save."""

    def __init__(
        self,
        path: Location,
        replicas: int,
        run: Location,
        timeout: float,
        buffer_bytes: int,
    ) -> None:
        self.run, self.replicas = run, replicas
        self._buffer_bytes = buffer_bytes
        self.folder = NodeFolder(
            location_for(path, run), min(timeout, _LONGEST_TIMEOUT)
        )
        self._timeout = self.folder.storage.timeout
        self.placement: Placement | None = None
        self._ranks: tuple[int, ...] = ()
        self.rank = 0  # this one, among those
        self.descent = Descent()
        self.serial = 0  # of the latest local save, on rank 0
        # Whether the next save must go to the run. It changes on all ranks at one call.
        self.needs_durable = True
        self.undrained: list[int] = []  # steps that never reached the run, until a save
        self.loaded: str | None = None  # kept until a later one is complete
        self.passed_over: list[str] = []  # for the first save to delete
        self.is_distrusted = False  # if it has lost files that were bound for the run
        self.disk, self.links = FirstFault(), FirstFault()
        self.for_replicas, self.for_serving = SpareBuffers(), SpareBuffers()
        self.metrics: Metrics = {}  # of the latest local checkpoint
        self._has_stated_space = False
        self._pace, self._has_warned = Pace(-math.inf, _WARNING_GAP_SECONDS), False

    def placement_for(self, rendezvous: Rendezvous) -> Placement | None:
        """Return what `find_nodes` found, unless that was for other ranks."""
        return self.placement if self._ranks == rendezvous.peers.ranks else None

    def find_nodes(self, rendezvous: Rendezvous) -> Placement:
        """Find out which ranks see the same folder. All ranks call it."""
        # A single rank has no token, and the mark of one that was killed may be there.
        token = rendezvous.token or secrets.token_hex(8)
        rank, seen = rendezvous.rank, []
        with rendezvous.heartbeat(), self.disk.catching():
            if not self.disk.first:
                self.folder.prepare(self.run)
                self.folder.mark(token, rank)
        rendezvous.gather_and_decide(None, lambda _: None)
        with rendezvous.heartbeat(), self.disk.catching():
            if not self.disk.first:
                seen = self.folder.marked_ranks(token)
        reports = rendezvous.gather((min(seen, default=rank), _host()), tuple[int, str])
        nodes = rendezvous.decide(nodes_of(reports), list[Node])
        placement = self.placement = Placement(nodes, rank, self.replicas)
        self._ranks, self.rank = rendezvous.peers.ranks, rank
        if placement.is_leader and not self.disk.first:
            with rendezvous.heartbeat(), suppress(*TIER_ERRORS):
                self.folder.clear_marks()
        return placement

    def exchange(
        self, rendezvous: Rendezvous, placement: Placement, *, is_drain: bool = False
    ) -> Exchange:
        return Exchange(
            rendezvous,
            self.folder.storage,
            placement,
            self.for_serving,
            is_drain=is_drain,
        )

    def files_at_once(self, largest: int) -> int:
        """How many files to hold in memory on their way to a replica, or to the run."""
        return max(min(self._buffer_bytes, host_memory.spare() // 2) // largest, 1)

    def take_over(self, highest: int = 0) -> None:
        """Number this job's saves after those of every job before it.

        The clock covers jobs on nodes that are not here now. A job that goes on after
        its successor has begun finds higher numbers than its own, and stops.
        """
        self.serial = max(self.serial, highest, time.time_ns() // 10**6)

    def start_over(self, committed: Attempt | None = None) -> None:
        """From here on the job's state descends from ``committed``, or from nothing."""
        self.descent, self.needs_durable = Descent(committed), committed is None
        self.metrics, self.loaded, self.undrained = {}, None, []

    def state_space(
        self, by_rank: Sequence[int], capacities: Sequence[int | None]
    ) -> None:
        """Say once, on rank 0, what the tier needs, and warn if a node has less."""
        placement = self.placement
        if self._has_stated_space or not placement:
            return
        self._has_stated_space = True
        needs = [MOST_CHECKPOINTS * n for n in placement.bytes_by_node(by_rank)]
        logger.info(
            "The local tier has %s, and takes up to %s on each, in %s",
            _nodes_text(placement),
            size_text(max(needs)),
            self.folder.location,
        )
        short = [
            (capacity - need, need, node.ranks[0])
            for node, need in zip(placement.nodes, needs, strict=True)
            if (capacity := capacities[node.ranks[0]]) is not None and capacity < need
        ]
        if short:
            lack, need, rank = min(short)
            logger.warning(
                "The local tier needs %s on the node of rank %d, and has room for %s. "
                "Local saves that do not fit are left out. Give it a larger folder or "
                "more memory.",
                size_text(need),
                rank,
                size_text(need + lack),
            )

    def warn(self, text: str) -> None:
        """Warn of a fault, less and less often."""
        is_due = self._pace.is_due(time.monotonic())
        self._has_warned |= is_due
        logger.log(logging.WARNING if is_due else logging.DEBUG, "%s", text)

    def note_sound(self, step: int) -> None:
        if self._has_warned:
            self._has_warned = False
            logger.info("The local tier holds step %d, whole.", step)

    def hurry(self) -> None:
        """After a signal, the job has only seconds to reach the run."""
        self.folder.storage.timeout = min(self._timeout, _TIMEOUT_AFTER_SIGNAL)

    def close(self) -> None:
        self.folder.storage.timeout, metrics = self._timeout, self.metrics
        self.start_over()
        self.metrics = metrics
        self.for_replicas.clear()
        self.for_serving.clear()


def _nodes_text(placement: Placement) -> str:
    if (count := len(placement.nodes)) == 1:
        return "1 node, so no replica"
    replicas = placement.replicas
    return f"{count} nodes and {replicas} replica{'s' * (replicas != 1)}"


def _host() -> str:
    """Containers on one machine have host names of their own, and share its boot."""
    name = socket.gethostname()
    with suppress(OSError):
        name = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashes.digest(name.encode())[:8]
