"""When a share of training time allows the next save. Pure."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import median_low

from asyncckpt.runtime.cost import CostMeter

# Only a save shows what saves cost. The first comes once the share covers this guess,
# and there are some steps to compare those beside it with.
_GUESSED_SECONDS = 0.05
_FIRST_STEPS = 3
# A save is paid for after it is made, so a run is always up to one save over its share.
# Counting the first one for more keeps a short run within 1.5 times the share.
_FIRST_WEIGHT = 1.5
# One freak save, or a spell of explicit ones, must not stop saves for hours. So the
# debt is at most this many times the usual cost.
MOST_SAVES_OWED = 10
# The first save may be that freak, and only a second one can show it.
LONGEST_FIRST_GAP_SECONDS = 3600.0


@dataclass(frozen=True)
class Budget:
    """The ``every="2%"`` option. Each save is paid off before the next is due."""

    share: float

    def due_at(self, meter: CostMeter) -> float:
        """The time from which this rank can afford another save."""
        saves = meter.saves
        if not saves:
            if len(meter.quiet_steps) < _FIRST_STEPS:
                return math.inf
            return meter.origin + _GUESSED_SECONDS / self.share
        if not meter.is_measured:
            return math.inf
        costs, paid_at = [save.seconds / self.share for save in saves], -math.inf
        for index, (save, cost) in enumerate(zip(saves, costs, strict=True)):
            usual = median_low(costs[max(index - 2, 0) : index + 1])
            # Time in which nothing was owed is not saved up, so there is no burst.
            paid_at = max(paid_at, save.started) + cost
            if save.is_first:
                paid_at = max(paid_at, meter.origin + _FIRST_WEIGHT * cost)
            paid_at = min(paid_at, save.started + MOST_SAVES_OWED * usual)
        if (last := saves[-1]).is_first:
            return min(paid_at, last.started + last.seconds + LONGEST_FIRST_GAP_SECONDS)
        return paid_at
