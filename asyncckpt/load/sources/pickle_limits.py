"""Bounds the memory and the time that one pickle can cost, here and in its readers."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from itertools import chain
from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.limits import MAX_DEPTH, exceeded
from asyncckpt.load.sources.records import CONTAINERS, MAPPINGS

_KEY_ITEMS = 256
# A real pickle needs a hundredth of this CPU time. Numbers can be chosen to collide as
# keys of a dict, which takes quadratic time and cannot be told from the keys cheaply.
_SECONDS, _SECONDS_PER_BYTE = 5.0, 5e-6


class PickleBudget:
    """Counts what has been built from one pickle of ``size`` bytes."""

    def __init__(self, size: int, what: str) -> None:
        self.what = what
        self.containers = self.items = self.copied = 0
        self._seconds = _SECONDS + size * _SECONDS_PER_BYTE
        self._deadline: float | None = None
        self._check(size, 0, 0)

    def check(self, containers: int = 0, items: int = 0) -> None:
        """Refuse the pickle if it is over a limit, with this many more."""
        self._check(self.copied, self.containers + containers, self.items + items)
        if self._deadline is None:  # Small pickles never ask for the time.
            self._deadline = time.thread_time() + self._seconds
        elif time.thread_time() > self._deadline:
            raise self._over(f"the limit of {self._seconds:.0f} s for reading it")

    def copy(self, nbytes: int) -> None:
        """Allow for a copy. Two bytes of pickle can ask for another of any string."""
        self.copied += nbytes
        self._check(self.copied, 0, 0)

    def check_key(self, key: Any) -> None:
        """Refuse a key whose hash would take for ever, or overflow the C stack."""
        parts = [key]
        for part in parts:
            if type(part) is tuple or type(part) is frozenset:
                if len(parts) + len(part) > _KEY_ITEMS:
                    raise self._over(f"the limit of {_KEY_ITEMS} items in one key")
                parts.extend(part)

    def check_expanded(self, values: list[Any], *, count_bytes: bool) -> None:
        """Refuse values that are over a limit once each shared part is repeated."""
        level = [value for value in values if type(value) in CONTAINERS]
        nbytes = containers = items = 0
        for _ in range(MAX_DEPTH):
            containers += len(level)
            items += sum(map(len, level))
            self._check(0, containers, items)
            level += [each.values() for each in level if type(each) in MAPPINGS]
            if count_bytes:
                nbytes += _bytes_in(chain.from_iterable(level))
                self._check(nbytes, 0, 0)
            level = [x for x in chain.from_iterable(level) if type(x) in CONTAINERS]
            if not level:
                return
        raise DamagedCheckpointError(
            f"{self.what} has a value that holds itself, or nests deeper than "
            f"{MAX_DEPTH} levels"
        )

    def _check(self, nbytes: int, containers: int, items: int) -> None:
        if limit := exceeded(nbytes, containers, items):
            raise self._over(limit)

    def _over(self, limit: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.what} is over {limit}")


def _bytes_in(values: Iterable[Any]) -> int:
    numpy = sys.modules.get("numpy")
    sized = (str, bytes, bytearray, numpy.ndarray) if numpy else (str, bytes, bytearray)
    return sum(
        x.nbytes if hasattr(x, "nbytes") else len(x)
        for x in values
        if isinstance(x, sized)
    )
