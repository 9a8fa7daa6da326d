"""Measures the training time that saves cost one rank. Pure: it is told the time.

A save costs its stall, and the slow-down of the steps that run beside it. The slow-down
is how much longer those steps took than the nearest ones with no save in flight.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from statistics import fmean, median_low

# How many steps with no save in flight a save's steps are compared with.
_FEWEST_COMPARED, _MOST_COMPARED = 32, 512
# A step that is longer than both of these held a pause, such as an evaluation.
_PAUSE_FACTOR, _PAUSE_SECONDS = 4.0, 1.0
_FEWEST_FOR_MEDIAN = 3
# A job's first steps are slow, so they are forgotten once this many follow its save.
_REPLACE_FIRST_STEPS = 4
_SAVES_KEPT = 16
# A save is measured after one quiet step for so many beside it, or `_FEWEST_COMPARED`.
_BESIDE_PER_QUIET_STEP = 4
# So many standard errors of a slow-down are left for the next save to confirm.
_DEFERRED_ERRORS = 0.5


@dataclass
class SaveCost:
    """What one save has cost so far, in seconds."""

    started: float
    in_call: float = 0.0
    stall: float = 0.0  # with later waits, as in the fence, and other ranks' stalls
    flight: float = math.inf  # from the call to the end of the background work
    slowdown: float = 0.0
    is_first: bool = False
    steps: list[float] = field(default_factory=list)  # those that ran beside it

    @property
    def seconds(self) -> float:
        return max(self.stall, self.in_call) + self.slowdown


class CostMeter:
    """Follows a rank's steps and saves from ``origin``, when training began."""

    def __init__(self, origin: float) -> None:
        self.origin = origin
        self.saves: list[SaveCost] = []  # the latest few
        self.quiet_steps: list[float] = []  # the latest with no save in flight
        self._earlier = 0.0  # the cost of all but the latest save
        self._boundary: float | None = None
        self._held = 0.0  # the seconds of the current step that are counted already
        self._is_beside_save = False
        self._quiet_since_save = 0
        # Noise makes saves seem to slow steps down, or to speed them up. That part is
        # carried to the next save, so noise cancels out and a real slow-down adds up.
        self._carried = self._to_carry = 0.0

    @property
    def lost(self) -> float:
        return self._earlier + sum(save.seconds for save in self.saves[-1:])

    @property
    def is_measured(self) -> bool:
        """Whether enough quiet steps have followed the latest save.

        Without them, a slow store's saves would all be compared with the same few old
        steps, and an error in those would be repeated for good.
        """
        beside = len(self.saves[-1].steps) if self.saves else 0
        wanted = min(beside // _BESIDE_PER_QUIET_STEP, _FEWEST_COMPARED)
        return self._quiet_since_save >= wanted

    def share_lost(self, now: float) -> float:
        return min(self.lost / (now - self.origin), 1.0) if now > self.origin else 0.0

    def restart(self, now: float) -> None:
        """Note that the time up to ``now`` was no step, as after a load."""
        self._boundary = None
        if not self.saves:
            self.origin = now

    def begin_save(self, now: float) -> SaveCost:
        """Return the new save's record, for the caller to fill in."""
        if self.saves and self._quiet_since_save < self._compared():
            self._estimate()
        save = SaveCost(now, is_first=not self.saves)
        self._earlier, self._carried = self.lost, self._to_carry
        self.saves = [*self.saves[1 - _SAVES_KEPT :], save]
        self._is_beside_save, self._quiet_since_save = True, 0
        return save

    def hold(self, seconds: float) -> None:
        """Count time in a call of the checkpointer towards the latest save."""
        if self.saves:
            self.saves[-1].in_call += seconds
            self._held += seconds

    def end_step(self, now: float, *, is_in_flight: bool) -> None:
        began, held, was_beside = self._boundary, self._held, self._is_beside_save
        if began is None:
            self.restart(now)
        self._boundary, self._held, self._is_beside_save = now, 0.0, is_in_flight
        if began is None:
            return
        seconds = max(now - began - held, 0.0)
        if was_beside and self.saves:
            self.saves[-1].steps.append(seconds)
        else:
            self.quiet_steps.append(seconds)
            del self.quiet_steps[:-_MOST_COMPARED]
            self._quiet_since_save += 1
        # The steps after a save are the best to compare with, so the estimate is made
        # again as their number doubles.
        count = self._quiet_since_save
        if count == _REPLACE_FIRST_STEPS and self.saves and self.saves[-1].is_first:
            del self.quiet_steps[:-count]
        is_round = count & (count - 1) == 0
        if self.saves and not is_in_flight and is_round and count <= self._compared():
            self._estimate()

    def _compared(self) -> int:
        count = 1 << len(self.saves[-1].steps).bit_length()
        return min(max(count, _FEWEST_COMPARED), _MOST_COMPARED)

    def _estimate(self) -> None:
        save, quiet = self.saves[-1], self.quiet_steps[-self._compared() :]
        if not (quiet and save.steps):
            return
        quiet = _without_pauses(quiet, median_low(quiet))
        usual = fmean(quiet)
        steps = _without_stall(save.steps, save.stall - save.in_call, usual)
        is_enough = len(steps) >= _FEWEST_FOR_MEDIAN
        kept = _without_pauses(steps, max(usual, is_enough * median_low(steps)))
        excess = (fmean(kept or [usual]) - usual) * len(steps) + self._carried
        variance = fmean((seconds - usual) ** 2 for seconds in quiet)
        error = math.sqrt(variance * len(steps) * (1 + len(steps) / len(quiet)))
        clear = max(excess - _DEFERRED_ERRORS * error, 0.0)
        save.slowdown = min(clear, save.flight)
        self._to_carry = max(excess - clear, -2 * error)


def _without_pauses(steps: list[float], typical: float) -> list[float]:
    longest = max(_PAUSE_FACTOR * typical, typical + _PAUSE_SECONDS)
    return [seconds for seconds in steps if seconds <= longest]


def _without_stall(steps: list[float], stall: float, usual: float) -> list[float]:
    """Take a stall that is counted already out of the longest steps, which held it."""
    steps = sorted(steps, reverse=True)
    for index, seconds in enumerate(steps):
        if (part := min(stall, seconds - usual)) <= 0:
            break
        steps[index], stall = seconds - part, stall - part
    return steps
