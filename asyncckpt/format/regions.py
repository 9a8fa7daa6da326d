"""Parts of a tensor, and the copies that move one part's overlap into another."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import prod

from msgspec import Struct

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]  # offset and size
# Empty, or (dim, blocks, parts): the dimension is `blocks` equal blocks, such as a gate
# and an up projection, and each is cut evenly in `parts`. Its packed order has the
# first part of every block, then the second part of every block, and so on.
Packing = tuple[int, ...]


class Region(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """Elements ``start`` to ``stop`` of a box in a tensor.

    They are counted row-major, unless ``order`` lists the dimensions from the slowest
    to the fastest in another way, as for FSDP1's channels-last weights. With a
    ``packing``, the box lies in the tensor as it is once that has reordered it.
    """

    offset: Shape
    size: Shape
    start: int
    stop: int
    order: Shape = ()
    packing: Packing = ()

    @property
    def numel(self) -> int:
        return self.stop - self.start

    def between(self, start: int, stop: int) -> Region:
        """Another range of the same box."""
        return Region(self.offset, self.size, start, stop, self.order, self.packing)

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
            and is_packing(self.packing, shape)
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
        if self.stored_strides == (1,):
            return self.stored_start + self.size[0]
        last = tuple(length - 1 for length in self.size)
        return self.stored_start + flat_index(last, self.stored_strides) + 1


@lru_cache(maxsize=4096)
def whole(shape: Shape) -> Region:
    return Region((0,) * len(shape), shape, 0, prod(shape))


def is_order(order: Shape, shape: Shape) -> bool:
    return not order or sorted(order) == list(range(len(shape)))


def is_packing(packing: Packing, shape: Shape) -> bool:
    if len(packing) != 3:
        return not packing
    dim, blocks, parts = packing
    is_sane = 0 <= dim < len(shape) and blocks > 0 and parts > 0
    return is_sane and not shape[dim] % (blocks * parts)


def repack(
    box: Box, shape: Shape, old: Packing, new: Packing
) -> Iterator[tuple[Shape, Box]]:
    """Cut ``box`` into those that it becomes under the ``new`` packing.

    Each comes with the point at which it begins under the ``old`` one.
    """
    if old == new:
        yield box[0], box
        return
    inverse = new and (new[0], new[2], new[1])
    for begins, plain in _unpack(box, shape, old):
        for at, packed in _unpack(plain, shape, inverse):
            steps = zip(begins, at, plain[0], strict=True)
            yield tuple(start + a - b for start, a, b in steps), packed


def _unpack(box: Box, shape: Shape, packing: Packing) -> Iterator[tuple[Shape, Box]]:
    if not packing:
        yield box[0], box
        return
    (offset, size), (dim, blocks, parts) = box, packing
    length = shape[dim] // (blocks * parts)
    at, end = offset[dim], offset[dim] + size[dim]
    while at < end:
        (part, block), within = divmod(at // length, blocks), at % length
        count = min(length - within, end - at)
        plain = _with(offset, dim, (block * parts + part) * length + within)
        yield _with(offset, dim, at), (plain, _with(size, dim, count))
        at += count


def _with(shape: Shape, dim: int, value: int) -> Shape:
    return (*shape[:dim], value, *shape[dim + 1 :])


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
    shape: Shape,
    stored: Region,
    live: Region,
    live_strides: Shape | None = None,
    stored_strides: Shape | None = None,
) -> list[Move]:
    """The copies that carry every element which both regions hold, once each.

    Both lie densely in memory, unless one is a full box and has its strides given.
    """
    if live_strides is None and stored_strides is None:
        if stored == live:
            count = live.stop - live.start
            return [Move((count,), 0, (1,), 0, (1,))] if count > 0 else []
        if stored.between(0, 0) == live.between(0, 0):
            return _flat_overlap(stored, 0, live, 0)
        whole_rows = stored.size[1:] == live.size[1:] == shape[1:]
        same_order = stored.packing == live.packing and not (stored.order or live.order)
        if shape and whole_rows and same_order:
            row = prod(shape[1:])
            return _flat_overlap(
                stored, stored.offset[0] * row, live, live.offset[0] * row
            )
    live_strides = live_strides or strides_of(live.size, live.order)
    stored_strides = stored_strides or strides_of(stored.size, stored.order)
    # The live boxes in the stored packing, each with where it begins in live memory.
    live_boxes = [
        (box, index_in((live.offset, live.size), begins, live_strides) - live.start)
        for live_box in live.boxes()
        for begins, box in repack(live_box, shape, live.packing, stored.packing)
    ]
    return [
        Move(
            common[1],
            index_in((stored.offset, stored.size), common[0], stored_strides)
            - stored.start,
            stored_strides,
            live_start + index_in(live_box, common[0], live_strides),
            live_strides,
        )
        for stored_box in stored.boxes()
        for live_box, live_start in live_boxes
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
