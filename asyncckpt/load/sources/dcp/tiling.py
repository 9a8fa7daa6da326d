"""Boxes that should fill a tensor exactly once, and those that a region touches."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, product
from math import prod

from asyncckpt.format.regions import Box, Region, Shape, intersect, repack

# A mesh cuts two or three. The check below doubles its work with each.
MAX_CUT_DIMS = 5


def cut_dims(shape: Shape, boxes: Sequence[Box]) -> list[int]:
    return [
        dim
        for dim, length in enumerate(shape)
        if any(size[dim] != length for _, size in boxes)
    ]


def flaw_of(shape: Shape, boxes: Sequence[Box]) -> str | None:
    """Say what keeps these boxes, none of them empty, from filling ``shape`` once."""
    for offset, size in boxes:
        if not len(offset) == len(size) == len(shape) or any(
            at + length > limit
            for at, length, limit in zip(offset, size, shape, strict=True)
        ):
            return "lie outside it"
    if excess := sum(prod(size) for _, size in boxes) - prod(shape):
        return "overlap" if excess > 0 else "leave a gap"
    if len(dims := cut_dims(shape, boxes)) > MAX_CUT_DIMS:
        return f"cut more than {MAX_CUT_DIMS} of its dimensions"
    # A box is the integral of its corners, with signs that alternate. So boxes add up
    # to the whole exactly if all corners cancel but the whole's own.
    signs = [prod(each) for each in product((1, -1), repeat=len(dims))]
    corners = Counter[Shape]()
    whole = [(-1, ((0,) * len(shape), shape))] if boxes else []
    for weight, (offset, size) in (*whole, *((1, box) for box in boxes)):
        ends = [(offset[dim], offset[dim] + size[dim]) for dim in dims]
        for corner, sign in zip(product(*ends), signs, strict=True):
            corners[corner] += weight * sign
    return "overlap, and leave a gap" if any(corners.values()) else None


class Tiling:
    """Sorts boxes along the dimension that is cut most often, to search them."""

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        self._shape, self._boxes = shape, boxes
        self._dims = cut_dims(shape, boxes)
        if not self._dims:
            return
        self._dim = dim = max(self._dims, key=lambda d: len({b[0][d] for b in boxes}))
        self._order = sorted(range(len(boxes)), key=lambda n: boxes[n][0][dim])
        self._starts = [boxes[n][0][dim] for n in self._order]
        ends = (boxes[n][0][dim] + boxes[n][1][dim] for n in self._order)
        self._reach = list(accumulate(ends, max))

    def touched(self, region: Region) -> list[int]:
        """Return the numbers of the boxes that hold an element of ``region``."""
        if not self._dims:
            return list(range(len(self._boxes)))
        found = set[int]()
        for packed in region.boxes():
            for _, box in repack(packed, self._shape, region.packing, ()):
                start = box[0][self._dim]
                first = bisect_right(self._reach, start)
                near = self._order[
                    first : bisect_left(self._starts, start + box[1][self._dim])
                ]
                if len(self._dims) > 1:
                    near = [n for n in near if intersect(self._boxes[n], box)]
                found.update(near)
        return sorted(found)
