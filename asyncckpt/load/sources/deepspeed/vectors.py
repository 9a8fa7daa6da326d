"""Where each weight lies in the flat vectors of one stage, on which ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

from asyncckpt.format.regions import Region, Shape
from asyncckpt.format.rules import Rule
from asyncckpt.load.sources.archives import Archive
from asyncckpt.load.sources.contents import CutTensor, Part, WholeTensor
from asyncckpt.load.sources.deepspeed.listing import TagFiles
from asyncckpt.threads import in_parallel

_File = TypeVar("_File")
_ALIGNMENT = 2  # elements, to which ZeRO-1 and ZeRO-2 round a rank's slice up


class VectorSlice(NamedTuple):
    """A weight at ``offset`` in a run of elements, of which each rank has ``chunk``.

    A rank keeps those at ``base`` in its vector. Under ZeRO-3 the run is the weight
    alone. Otherwise it is the whole group.
    """

    name: str
    shape: Shape
    vector: int
    ranks: range
    offset: int
    chunk: int
    base: int = 0

    def held(self, position: int) -> tuple[int, int, int]:
        """Return the range of it that a rank holds, and where in the rank's vector."""
        first = position * self.chunk - self.offset
        start = max(first, 0)
        stop = max(min(first + self.chunk, prod(self.shape)), start)
        return start, stop, self.base + start - first


def place_one_by_one(
    shapes: Mapping[str, Shape], vector: int, ranks: range
) -> Iterator[VectorSlice]:
    """ZeRO-3 pads and cuts each weight, and a rank joins its slices."""
    base = 0
    for name, shape in shapes.items():
        chunk = -(-prod(shape) // len(ranks))
        yield VectorSlice(name, shape, vector, ranks, 0, chunk, base)
        base += chunk


def place_together(
    shapes: Mapping[str, Shape], paddings: list[int], vector: int, ranks: range
) -> Iterator[VectorSlice]:
    """ZeRO-1 and ZeRO-2 join the weights of a group, then pad and cut the whole."""
    total = sum(map(prod, shapes.values())) + sum(paddings)
    chunk = -(-total // (len(ranks) * _ALIGNMENT)) * _ALIGNMENT
    offset = 0
    for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
        yield VectorSlice(name, shape, vector, ranks, offset, chunk)
        offset += prod(shape) + padding


class RankFiles(Generic[_File]):
    """A file for each rank. Only those that a load asks for are opened and checked."""

    def __init__(
        self,
        listing: TagFiles,
        name: Callable[[int], str],
        check: Callable[[int, Archive, str], _File],
    ) -> None:
        self.archive = cache(lambda rank: listing.archive(name(rank)))
        self._path = lambda rank: listing.files.path(name(rank))
        self._workers = listing.files.storage.read_concurrency
        self._check = check
        self._checked: dict[int, _File] = {}
        self._wanted: set[int] = set()

    def __getitem__(self, rank: int) -> _File:
        if rank not in self._checked:
            # A check reads, so all that a plan will need are made side by side.
            wanted, self._wanted = self._wanted, set()
            ranks = sorted({rank, *wanted} - self._checked.keys())
            in_parallel(self._open, ranks, self._workers)
        return self._checked[rank]

    def cut(
        self, place: VectorSlice, dtype: str, vector_of: Callable[[_File], Any]
    ) -> CutTensor:
        return CutTensor(dtype, place.shape, partial(self._parts, place, vector_of))

    def _open(self, rank: int) -> None:
        self._checked[rank] = self._check(rank, self.archive(rank), self._path(rank))

    def _parts(
        self, place: VectorSlice, vector_of: Callable[[_File], Any], wanted: Region
    ) -> Iterator[Part]:
        shape, rule = place.shape, Rule(offset=place.offset, chunk=place.chunk)
        for position in rule.writers(shape, len(place.ranks), wanted):
            rank, (start, stop, at) = place.ranks[position], place.held(position)
            self._wanted.add(rank)
            yield Part(
                Region((0,) * len(shape), shape, start, stop),
                partial(self._locate, rank, vector_of, at, at + stop - start),
                self.archive(rank),
            )

    def _locate(
        self, rank: int, vector_of: Callable[[_File], Any], start: int, stop: int
    ) -> WholeTensor:
        vector: WholeTensor = vector_of(self[rank])
        return vector.between(start, stop)
