"""Finds the stored regions that a box of a converted tensor needs, and joins them."""

from __future__ import annotations

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from asyncckpt.format.conversion import (
    Cat,
    Narrow,
    Reshape,
    Step,
    Transpose,
    Weight,
    shape_of,
    spliced,
    swapped,
)
from asyncckpt.format.regions import Box, Shape, flat_index, strides_of, whole

Later = Callable[[], Tensor]  # may be called once the stored regions have been read


class Converter:
    """``read`` asks for a box of a weight, which must come in ``dtype``."""

    def __init__(self, read: Callable[[str, Box], Later], dtype: torch.dtype) -> None:
        self._read, self._dtype = read, dtype

    def box(self, step: Step, box: Box) -> Later:
        offset, size = box
        if isinstance(step, Weight):
            return self._read(step.name, box)
        if isinstance(step, Narrow):
            start = (offset[step.dim] + step.start,)
            return self.box(step.of, (spliced(offset, step.dim, 1, start), size))
        if isinstance(step, Transpose):
            dims = step.dim, step.other
            inner = self.box(step.of, (swapped(offset, *dims), swapped(size, *dims)))
            return lambda: inner().transpose(*dims)
        if isinstance(step, Cat):
            return self._cat(step, box)
        if isinstance(step, Reshape):
            return self._reshape(step, box)
        return lambda: torch.zeros(size, dtype=self._dtype, device="cpu")

    def _cat(self, step: Cat, box: Box) -> Later:
        dim, parts = step.dim, []
        start, stop = box[0][dim], box[0][dim] + box[1][dim]
        for part in step.parts:
            length = shape_of(part)[dim]
            if (count := min(stop, length) - max(start, 0)) > 0:
                inner = _with(box, dim, 1, ((max(start, 0),), (count,)))
                parts.append(self.box(part, inner))
            start, stop = start - length, stop - length
        return _joined(parts, dim)

    def _reshape(self, step: Reshape, box: Box) -> Later:
        dim, end = step.dim, step.dim + len(step.sizes)
        offset, size = box[0][dim:end], box[1][dim:end]
        strides = strides_of(step.sizes)
        start = flat_index(offset, strides)
        length = flat_index(tuple(n - 1 for n in size), strides) + 1
        if length > 2 * prod(size):  # Too much lies between its elements, so halve it.
            at = next(at for at in range(dim, end) if box[1][at] > 1)
            first, half = box[0][at], box[1][at] // 2
            halves = ((first,), (half,)), ((first + half,), (box[1][at] - half,))
            boxes = (_with(box, at, 1, part) for part in halves)
            return _joined([self._reshape(step, part) for part in boxes], at)
        flat = self._flat(step, box, start, start + length)

        def unflattened() -> Tensor:
            tensor = flat()
            apart = tuple(stride * tensor.stride(dim) for stride in strides)
            return tensor.as_strided(box[1], spliced(tensor.stride(), dim, 1, apart))

        return unflattened

    def _flat(self, step: Reshape, box: Box, start: int, stop: int) -> Later:
        """``box``, with a flat range in place of the reshaped dimensions."""
        dim, count = step.dim, len(step.sizes)
        merged = whole(shape_of(step.of)[dim : dim + step.count])

        def flattened(inner: Box) -> Later:
            part = self.box(step.of, _with(box, dim, count, inner))
            return lambda: part().reshape(spliced(box[1], dim, count, (-1,)))

        return _joined(list(map(flattened, merged.between(start, stop).boxes())), dim)


def _with(box: Box, dim: int, count: int, new: Box) -> Box:
    return spliced(box[0], dim, count, new[0]), spliced(box[1], dim, count, new[1])


def _joined(parts: list[Later], dim: int) -> Later:
    if len(parts) == 1:
        return parts[0]
    return lambda: torch.cat([part() for part in parts], dim)


def first_element(step: Step) -> tuple[str, Shape]:
    """Return the weight that a tensor begins in, and where. Reads go in this order."""
    found = []

    def note(name: str, box: Box) -> Later:
        found.append((name, box[0]))
        return Tensor

    shape = shape_of(step)
    if prod(shape):
        Converter(note, torch.uint8).box(step, ((0,) * len(shape), (1,) * len(shape)))
    return found[0] if found else ("", ())
