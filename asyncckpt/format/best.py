"""Ranks checkpoints by a number in their metadata."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real
from typing import Any, Literal, TypeVar

from asyncckpt.errors import UsageError

_T = TypeVar("_T")


@dataclass(frozen=True)
class Best:
    """The ``count`` checkpoints with the lowest or highest ``metadata[metric]``.

    One that lacks the metric, or has NaN for it, is never among the best. Of two
    equal ones the earlier is the better.
    """

    metric: str
    mode: Literal["min", "max"] = "min"
    count: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.metric, str):
            raise UsageError(
                f"Best takes the name of a key in the metadata, not {self.metric!r}."
            )
        if self.mode not in ("min", "max"):
            raise UsageError(f"mode must be 'min' or 'max', not {self.mode!r}.")
        if type(self.count) is not int or self.count < 1:
            raise UsageError(f"count must be 1 or more, not {self.count!r}.")


def score(best: Best, metadata: Mapping[str, Any]) -> float | None:
    """Lower is better. None if the metadata has no number for the metric."""
    value = metadata.get(best.metric)
    if not isinstance(value, Real | Decimal):
        return None
    try:
        number = float(value)
    except (OverflowError, ValueError):
        return None
    if math.isnan(number):
        return None
    return number if best.mode == "min" else -number


def ranked(
    best: Best, oldest_first: Iterable[_T], metadata: Callable[[_T], Mapping[str, Any]]
) -> list[_T]:
    """Those that have the metric, the best first."""
    scored = [(score(best, metadata(item)), item) for item in oldest_first]
    found = [(value, item) for value, item in scored if value is not None]
    return [item for _, item in sorted(found, key=lambda pair: pair[0])]
