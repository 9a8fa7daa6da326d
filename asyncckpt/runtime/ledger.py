"""Feeds a run's `CostMeter` from the clock, and from the saves in flight."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager

from asyncckpt.interrupts import always
from asyncckpt.runtime.cost import CostMeter, SaveCost
from asyncckpt.save.context import Saves
from asyncckpt.save.pending import Outcome


class Ledger:
    """Any thread may read its properties. Only the training thread calls the rest.

    Local saves also wait for those ``beside`` them to land, whose cost is not theirs.
    """

    def __init__(self, saves: Saves, beside: Saves | None = None) -> None:
        self.meter = CostMeter(time.monotonic())
        self._saves, self._beside = saves, beside
        self._is_in_save = False
        self._latest: tuple[SaveCost, Outcome] | None = None

    @property
    def is_in_flight(self) -> bool:
        """Whether a save that began now might have to wait for the one before."""
        other = self._beside and self._beside.latest
        if self._is_in_save or (other and other.holds_up_tier):
            return True
        if not (latest := self._saves.latest):
            return False
        return not (latest.outcome.known.is_set() and latest.outcome.status.ended)

    @property
    def share_lost(self) -> float:
        self._read_stall()
        return self.meter.share_lost(time.monotonic())

    def end_step(self) -> None:
        is_in_flight = self.is_in_flight  # first: once it is false, the stall is final
        self._read_stall()
        self.meter.end_step(time.monotonic(), is_in_flight=is_in_flight)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Enclose a call of ``save``."""
        started, before = time.monotonic(), self._saves.latest
        with always(lambda: setattr(self, "_is_in_save", False)):
            self._is_in_save = True
            try:
                yield
            finally:
                if (task := self._saves.latest) and task is not before:
                    self._read_stall()  # of the save before, which is over by now
                    self._latest = self.meter.begin_save(started), task.outcome
                    self.meter.hold(time.monotonic() - started)

    def _read_stall(self) -> None:
        if self._latest:
            cost, outcome = self._latest
            status = outcome.status
            cost.stall = max(status.slowest_stall, cost.in_call + status.later_stall)
            if status.ended is not None:
                cost.flight = status.ended - cost.started
