"""What a save is doing, and which calls of the program are waiting for it."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from asyncckpt.interrupts import always
from asyncckpt.log import Pace

LONG_WAIT_SECONDS = 30.0


@dataclass(eq=False)
class Wait:
    call: str
    since: float
    give_up_after: float  # the seconds after which an outage costs the save
    pace: Pace


class SaveStatus:
    """Create it on the training thread. Any thread may then use it."""

    def __init__(self) -> None:
        self.stage = "copying the state"
        self.waits: set[Wait] = set()
        self.follower: SaveStatus | None = None  # the next save, which waits for this
        self.later_stall = 0.0  # seconds that training waited after `save` returned
        self.slowest_stall = 0.0  # of any rank, with the time on its GPU
        self.ended: float | None = None  # when it stopped holding up the next save
        self._trainer = threading.get_ident()

    @property
    def blocks_training(self) -> bool:
        """Whether a call is waiting that would rather lose this save to an outage."""
        now, follower = time.monotonic(), self.follower
        return any(
            now >= wait.since + wait.give_up_after for wait in self.waits.copy()
        ) or (follower is not None and follower.blocks_training)

    def end(self) -> None:
        self.ended = self.ended or time.monotonic()

    @contextmanager
    def awaited(
        self, call: str, *, give_up_after: float = math.inf, is_stall: bool = False
    ) -> Iterator[None]:
        """Enclose a wait. With ``is_stall``, it counts as a cost of this save."""
        now = time.monotonic()
        pace = Pace(now + LONG_WAIT_SECONDS, LONG_WAIT_SECONDS)
        wait = Wait(call, now, give_up_after, pace)
        with always(lambda: self.waits.discard(wait)):
            self.waits.add(wait)
            yield
        if is_stall and threading.get_ident() == self._trainer:
            self.later_stall += time.monotonic() - now
