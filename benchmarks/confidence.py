"""A ratio of two sums of paired samples, with its 95% confidence interval."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import stdev
from typing import NamedTuple

_FEWEST_BATCHES, _MOST_BATCHES = 3, 20


class Estimate(NamedTuple):
    value: float
    margin: float  # on either side. It is infinite with too few samples.


def ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Neighbouring samples share noise, so many are first added up in batches."""
    value = sum(above) / sum(below)
    residuals = [a - value * b for a, b in zip(above, below, strict=True)]
    size = math.ceil(len(residuals) / _MOST_BATCHES)
    batches = [sum(residuals[at : at + size]) for at in range(0, len(residuals), size)]
    if len(batches) < _FEWEST_BATCHES:
        return Estimate(value, math.inf)
    error = stdev(batches) * math.sqrt(len(batches)) / sum(below)
    return Estimate(value, _student(len(batches) - 1) * error)


def _student(freedom: int) -> float:
    """The 97.5% quantile of Student's t, by its series in 1 / ``freedom``."""
    terms = (1.960, 2.372, 2.823, 2.556, 1.590)
    return sum(term / freedom**power for power, term in enumerate(terms))
