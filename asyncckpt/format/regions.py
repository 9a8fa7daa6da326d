"""Parts of a tensor, and the copies that move one part's overlap into another."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod

from msgspec import Struct

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]  # offset and size


class Region(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Elements ``start`` to ``stop`` of a box in a tensor.

    They are counted row-major, unless ``order`` lists the dimensions from the slowest
    to the fastest in another way, as for FSDP1's channels-last weights.
    """

    offset: Shape
    size: Shape
    start: int
    stop: int
    order: Shape = ()

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> Region:
        """Another range of the same box."""
        return Region(self.offset, self.size, start, stop, self.order)

    def boxes(self) -> Iterator[Box]:
        """The region as at most ``2 * ndim - 1`` boxes, in order."""
        order = self.order or tuple(range(len(self.size)))
        places = [order.index(dim) for dim in range(len(order))]
        for at, size in _split(
            tuple(self.size[d] for d in order), self.start, self.stop
        ):
            yield (
                tuple(self.offset[dim] + at[place] for dim, place in enumerate(places)),
                tuple(size[place] for place in places),
            )

    def lies_in(self, shape: Shape) -> bool:
        return (
            len(self.offset) == len(self.size) == len(shape)
            and all(
                0 <= at <= at + length <= limit
                for at, length, limit in zip(self.offset, self.size, shape, strict=True)
            )
            and 0 <= self.start <= self.stop <= prod(self.size)
            and is_order(self.order, shape)
        )


class Move(Struct, frozen=True, gc=False):
    """One strided copy between stored and live memory, counted in elements.

    Each side's start is relative to the first element of that side's region.
    """

    size: Shape
    stored_start: int
    stored_strides: Shape
    live_start: int
    live_strides: Shape

    @property
    def stored_stop(self) -> int:
        last = tuple(length - 1 for length in self.size)
        return self.stored_start + flat_index(last, self.stored_strides) + 1


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Region:
    return Region((0,) * len(shape), shape, 0, prod(shape))


def is_order(order: Shape, shape: Shape) -> bool:
    return not order or sorted(order) == list(range(len(shape)))


def strides_of(size: Shape, order: Shape = ()) -> Shape:
    """The strides of a dense box whose dimensions lie in ``order``."""
    strides, stride = [0] * len(size), 1
    for dim in reversed(order or range(len(size))):
        strides[dim] = stride
        stride *= size[dim]
    return tuple(strides)


def flat_index(point: Shape, strides: Shape) -> int:
    return sum(at * stride for at, stride in zip(point, strides, strict=True))


def index_in(box: Box, point: Shape, strides: Shape) -> int:
    """Where ``point`` of the tensor lies in memory that holds ``box``."""
    return flat_index(point, strides) - flat_index(box[0], strides)


def intersect(one: Box, other: Box) -> Box | None:
    offset = tuple(map(max, one[0], other[0]))
    size = tuple(
        min(a + m, b + n) - at
        for a, m, b, n, at in zip(*one, *other, offset, strict=True)
    )
    return (offset, size) if all(length > 0 for length in size) else None


def overlap(
    shape: Shape, stored: Region, live: Region, live_strides: Shape | None = None
) -> list[Move]:
    """The copies that carry every element which both regions hold, once each.

    Both lie densely in memory, unless ``live`` is a full box with ``live_strides``.
    """
    if live_strides is None:
        if stored.between(0, 0) == live.between(0, 0):
            return _flat_overlap(stored, 0, live, 0)
        whole_rows = stored.size[1:] == live.size[1:] == shape[1:]
        if shape and whole_rows and not (stored.order or live.order):
            row = prod(shape[1:])
            return _flat_overlap(
                stored, stored.offset[0] * row, live, live.offset[0] * row
            )
        live_strides = strides_of(live.size, live.order)
    stored_strides = strides_of(stored.size, stored.order)
    live_boxes = list(live.boxes())
    return [
        Move(
            common[1],
            index_in((stored.offset, stored.size), common[0], stored_strides)
            - stored.start,
            stored_strides,
            index_in((live.offset, live.size), common[0], live_strides) - live.start,
            live_strides,
        )
        for stored_box in stored.boxes()
        for live_box in live_boxes
        if (common := intersect(stored_box, live_box))
    ]


def _flat_overlap(
    stored: Region, stored_base: int, live: Region, live_base: int
) -> list[Move]:
    stored_start, live_start = stored_base + stored.start, live_base + live.start
    start = max(stored_start, live_start)
    stop = min(stored_base + stored.stop, live_base + live.stop)
    if start >= stop:
        return []
    return [Move((stop - start,), start - stored_start, (1,), start - live_start, (1,))]


def _split(size: Shape, start: int, stop: int) -> Iterator[Box]:
    if start >= stop:
        return
    if not size:
        yield (), ()
        return
    row = prod(size[1:])

    def inside(index: int) -> Iterator[Box]:
        base = index * row
        for at, part in _split(size[1:], max(start - base, 0), min(stop - base, row)):
            yield (index, *at), (1, *part)

    first, last = -(-start // row), stop // row  # the whole rows
    if start % row:
        yield from inside(start // row)
    if first < last:
        yield (first, *(0,) * len(size[1:])), (last - first, *size[1:])
    if stop % row and first <= last:
        yield from inside(last)
