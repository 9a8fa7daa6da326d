"""Tells files of two saves apart by their optimizer's step counters.

Nothing else in a data file says which save it is from. Counters may rightly differ
between weights, but the ranks share them out evenly, so they would not differ by file.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from itertools import islice
from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.load.sources.archives import Archive, open_all, scalar
from asyncckpt.load.sources.dcp.chunks import ChunkFiles
from asyncckpt.load.sources.dcp.metadata import Chunk, Item

_SAMPLED_FILES = 8  # A load of the weights alone reads no other counters.
_LEAST_COUNTERS = 3  # Fewer in a file may agree by chance.


def optimizer_of(name: str, item: Item) -> str | None:
    """Return the start of the optimizer's names, if this is one of its counters."""
    start, state, _ = f".{name}".partition(".state.")
    is_counter = state and name.endswith(".step") and not item.shape and item.boxes
    return start if is_counter else None


def read_count(
    stored: ChunkFiles, name: str, item: Item, chunk: Chunk
) -> int | float | None:
    found: Any = (
        stored.locate(name, item, chunk) if item.dtype else stored.archive(chunk).value
    )
    count = scalar(stored.files.storage, found)
    return count if type(count) in (int, float) else None


class Counters:
    """Reads all counters only once two of those that are read anyway differ."""

    def __init__(self, items: dict[str, Item], stored: ChunkFiles) -> None:
        self._items, self._stored = items, stored
        self._optimizers: dict[str, str] = {}  # by counter
        self._by_file: dict[str, dict[str, list[str]]] = {}  # by optimizer
        for name, item in items.items():
            if (optimizer := optimizer_of(name, item)) is not None:
                self._optimizers[name] = optimizer
                by_file = self._by_file.setdefault(optimizer, {})
                by_file.setdefault(item.chunk().file, []).append(name)
        self._sampled = [
            names[0]
            for by_file in self._by_file.values()
            if len(by_file) > 1
            for names in islice(by_file.values(), _SAMPLED_FILES)
        ]
        self.notes: list[str] = []  # on what is likely, but not proven
        self._first: dict[str, int | float | None] = {}
        self._compare_files = cache(self._compare_all_files)

    def sample(self) -> list[Archive]:
        return self._archives(self._sampled)

    def check_sample(self) -> None:
        for name in self._sampled:
            self._check(name)

    def check_for(self, name: str) -> Callable[[], None] | None:
        return partial(self._check, name) if name in self._optimizers else None

    def _archives(self, names: list[str]) -> list[Archive]:
        items = map(self._items.__getitem__, names)
        chunks = (item.chunk() for item in items if not item.is_raw(item.chunk()))
        return list(map(self._stored.archive, chunks))

    def _count(self, name: str) -> int | float | None:
        item = self._items[name]
        return read_count(self._stored, name, item, item.chunk())

    def _check(self, name: str) -> None:
        optimizer, count = self._optimizers[name], self._count(name)
        if self._first.setdefault(optimizer, count) != count:
            self._compare_files(optimizer)

    def _compare_all_files(self, optimizer: str) -> None:
        by_file = self._by_file[optimizer]
        open_all(self._archives([n for names in by_file.values() for n in names]))
        found = {file: set(map(self._count, names)) for file, names in by_file.items()}
        if any(len(counts) > 1 or None in counts for counts in found.values()):
            return
        counts = {file: each.pop() for file, each in found.items()}
        # Only files with state of the same weight must agree. Pipeline stages need not.
        holders = defaultdict[str, set[str]](set)
        for name, item in self._items.items():
            holders[name.rpartition(".")[0]].update(p[0] for p in item.places.values())
        for file, count in counts.items():
            shared = (holders[name.rpartition(".")[0]] for name in by_file[file])
            for other in sorted(set[str]().union(*shared) & counts.keys()):
                if counts[other] == count:
                    continue
                one, two = map(self._stored.files.path, (file, other))
                if min(len(by_file[file]), len(by_file[other])) >= _LEAST_COUNTERS:
                    raise two_saves(one, count, two, counts[other])
                self.notes = self.notes or [
                    f"The optimizer is at step {count:.0f} in {one}, and at step "
                    f"{counts[other]:.0f} in {two}. Unless a weight missed updates, "
                    "these files are from two different saves."
                ]


def two_saves(file: str, count: Any, other: str, its: Any) -> DamagedCheckpointError:
    return DamagedCheckpointError(
        f"{file} and {other} are from two different saves: the optimizer is at step "
        f"{count:.0f} in the one, and at step {its:.0f} in the other"
    )
