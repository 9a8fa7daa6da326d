"""One compact rule per tensor for which rank wrote which part of it."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod

from msgspec import Struct

from asyncckpt.format.regions import (
    Box,
    Packing,
    Region,
    Shape,
    index_in,
    intersect,
    is_order,
    is_packing,
    repack,
    strides_of,
)

Cuts = tuple[tuple[int, int], ...]
Group = tuple[int, ...]  # some or all ranks, in the order that a rule counts them


class Rule(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Divides a tensor among the members of a group, in three stages.

    1. Each ``(dim, parts)`` of ``cuts`` cuts every box so far as ``torch.chunk`` does.
    2. If ``chunk`` is not 0, a box is flattened (in ``order``, as a region is), placed
       at ``offset`` in a longer vector, and that is cut into slots of ``chunk``.
    3. A slot is divided evenly among the ``replicas`` that hold it.

    A ``packing`` reorders the tensor before all that.

    Members are counted by box, then slot, then replica. So their shares cannot
    overlap, whatever the numbers are.
    """

    group: int = 0
    cuts: Cuts = ()
    offset: int = 0
    chunk: int = 0
    replicas: int = 1
    order: Shape = ()
    packing: Packing = ()

    def fits(self, shape: Shape, members: int) -> bool:
        """Whether ``members`` ranks cover a tensor of ``shape`` under this rule."""
        if self.offset < 0 or self.chunk < 0 or self.replicas < 1:
            return False
        if not (is_order(self.order, shape) and is_packing(self.packing, shape)):
            return False
        if not all(0 <= dim < len(shape) and parts > 0 for dim, parts in self.cuts):
            return False
        slots, rest = divmod(members, self._boxes * self.replicas)
        if rest or not self.chunk:
            return not rest and slots == 1
        largest = prod(box_of(shape, self.cuts, 0)[1])
        return self.offset + largest <= slots * self.chunk

    def held(self, shape: Shape, position: int, members: int) -> Region:
        """The slot that the member at ``position`` holds, with its replicas."""
        index, rest = divmod(position, members // self._boxes)
        offset, size = box_of(shape, self.cuts, index)
        start, stop = self._slot(rest // self.replicas, prod(size))
        return Region(offset, size, start, stop, self.order, self.packing)

    def share(self, shape: Shape, position: int, members: int) -> Region:
        """The part that the member at ``position`` writes."""
        slot = self.held(shape, position, members)
        each = -(-slot.numel // self.replicas)
        start = min(slot.start + position % self.replicas * each, slot.stop)
        return slot.between(start, min(start + each, slot.stop))

    def writers(self, shape: Shape, members: int, wanted: Region) -> tuple[int, ...]:
        """The positions whose shares lie between the ends of ``wanted``, box by box."""
        is_laid_alike = (wanted.order, wanted.packing) == (self.order, self.packing)
        if not self.cuts and wanted.size == shape and is_laid_alike and wanted.numel:
            return tuple(self._span(wanted.start, wanted.stop - 1, prod(shape)))
        found: set[int] = set()
        for _, part in (
            found
            for box in wanted.boxes()
            for found in repack(box, shape, wanted.packing, self.packing)
        ):
            for index, box in _overlapping(((0,) * len(shape), shape), self.cuts, part):
                common = intersect(box, part)
                assert common is not None
                strides = strides_of(box[1], self.order)
                first = index_in(box, common[0], strides)
                corner = tuple(a + n - 1 for a, n in zip(*common, strict=True))
                last = index_in(box, corner, strides)
                base = index * (members // self._boxes)
                found.update(base + at for at in self._span(first, last, prod(box[1])))
        return tuple(sorted(found))

    @property
    def _boxes(self) -> int:
        return prod([parts for _, parts in self.cuts]) if self.cuts else 1

    def _slot(self, slot: int, numel: int) -> tuple[int, int]:
        if not self.chunk:
            return 0, numel
        start = slot * self.chunk - self.offset
        return min(max(start, 0), numel), min(max(start + self.chunk, 0), numel)

    def _span(self, first: int, last: int, numel: int) -> Iterator[int]:
        """Positions within one box that write its elements ``first`` to ``last``."""
        chunk, offset = self.chunk, self.offset
        slots = (
            range((first + offset) // chunk, (last + offset) // chunk + 1)
            if chunk
            else (0,)
        )
        for slot in slots:
            start, stop = self._slot(slot, numel)
            each = -(-(stop - start) // self.replicas)
            low, high = max(first, start) - start, min(last, stop - 1) - start
            for replica in range(low // each, high // each + 1):
                yield slot * self.replicas + replica


# A model has few shapes, and each moment has its weight's, so most answers repeat.
share_of = lru_cache(maxsize=4096)(Rule.share)
writers_of = lru_cache(maxsize=4096)(Rule.writers)


def box_of(shape: Shape, cuts: Cuts, index: int) -> Box:
    """Box number ``index`` of those that ``cuts`` make."""
    box: Box = (0,) * len(shape), shape
    if not cuts:
        return box
    below = prod(parts for _, parts in cuts)
    for dim, parts in cuts:
        below //= parts
        box = _chunk(box, dim, parts, index // below % parts)
    return box


def _chunk(box: Box, dim: int, parts: int, index: int) -> Box:
    offset, size = box
    each = -(-size[dim] // parts)
    start = min(index * each, size[dim])
    return (
        (*offset[:dim], offset[dim] + start, *offset[dim + 1 :]),
        (*size[:dim], min(each, size[dim] - start), *size[dim + 1 :]),
    )


def _overlapping(box: Box, cuts: Cuts, part: Box) -> Iterator[tuple[int, Box]]:
    """Yield the numbered boxes that ``cuts`` make of ``box``, within ``part``."""
    common = intersect(box, part)
    if common is None:
        return
    if not cuts:
        yield 0, box
        return
    (dim, parts), rest = cuts[0], cuts[1:]
    each = -(-box[1][dim] // parts)
    low = common[0][dim] - box[0][dim]
    below = prod(parts for _, parts in rest)
    for index in range(low // each, (low + common[1][dim] - 1) // each + 1):
        for inner, found in _overlapping(_chunk(box, dim, parts, index), rest, part):
            yield index * below + inner, found
