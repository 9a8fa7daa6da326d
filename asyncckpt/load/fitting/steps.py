"""Turns a read of a converted tensor into reads of the tensors that it is made of.

Each fills a strided view of the same memory, so nothing is put together first.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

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
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import (
    Region,
    Shape,
    flat_index,
    index_in,
    repack,
    strides_of,
    whole,
)


class _View(NamedTuple):
    """A box of a tensor, and where it lies in the memory that is to be filled."""

    offset: Shape
    size: Shape
    strides: Shape
    at: int


def read_items(
    step: Step, sources: Mapping[str, TensorInfo], item: ReadItem
) -> Iterator[ReadItem]:
    """Yield the items on ``sources`` that fill ``item`` with what ``step`` makes."""
    if isinstance(step, Weight):
        yield replace(item, tensor=sources[step.name])
        return
    data, region, shape = item.data.detach(), item.region, shape_of(step)
    is_dense = data.is_contiguous()
    strides = strides_of(region.size, region.order) if is_dense else data.stride()
    origin = data.storage_offset() + item.at - region.start
    for packed in region.boxes():
        for begins, box in repack(packed, shape, region.packing, ()):
            at = origin + index_in((region.offset, region.size), begins, strides)
            for name, view in _sources(step, _View(*box, tuple(strides), at)):
                yield ReadItem(
                    sources[name],
                    Region(view.offset, view.size, 0, prod(view.size)),
                    data.as_strided(view.size, view.strides, view.at),
                    live=item.live,
                )


def _sources(step: Step, view: _View) -> Iterator[tuple[str, _View]]:
    offset, size, strides, at = view
    if isinstance(step, Weight):
        yield step.name, view
    elif isinstance(step, Narrow):
        moved = spliced(offset, step.dim, 1, (offset[step.dim] + step.start,))
        yield from _sources(step.of, view._replace(offset=moved))
    elif isinstance(step, Transpose):
        offset, size, strides = (swapped(s, step.dim, step.other) for s in view[:3])
        yield from _sources(step.of, _View(offset, size, strides, at))
    elif isinstance(step, Reshape):
        for before in _before_reshape(step, view):
            yield from _sources(step.of, before)
    else:
        assert isinstance(step, Cat), "A load's conversions make no zeros."
        for part, inside in _in_parts(step, view):
            yield from _sources(part, inside)


def _in_parts(step: Cat, view: _View) -> Iterator[tuple[Step, _View]]:
    dim, (offset, size, strides, at) = step.dim, view
    end = 0
    for part in step.parts:
        begin, end = end, end + shape_of(part)[dim]
        start, stop = max(begin, offset[dim]), min(end, offset[dim] + size[dim])
        if start < stop:
            inside = _View(
                spliced(offset, dim, 1, (start - begin,)),
                spliced(size, dim, 1, (stop - start,)),
                strides,
                at + (start - offset[dim]) * strides[dim],
            )
            yield part, inside


def _before_reshape(step: Reshape, view: _View) -> Iterator[_View]:
    dim, count = step.dim, len(step.sizes)
    old = shape_of(step.of)[dim : dim + step.count]
    flat = strides_of(old)
    offset, size, strides = (each[dim : dim + count] for each in view[:3])
    for start, length, stride, at in _runs(step.sizes, offset, size, strides):
        for corner, extent in whole(old).between(start, start + length).boxes():
            yield _View(
                spliced(view.offset, dim, count, corner),
                spliced(view.size, dim, count, extent),
                spliced(view.strides, dim, count, tuple(n * stride for n in flat)),
                view.at + at + (flat_index(corner, flat) - start) * stride,
            )


def _runs(
    shape: Shape, offset: Shape, size: Shape, strides: Shape
) -> Iterator[tuple[int, int, int, int]]:
    """Cut a box into row-major ranges that are evenly spaced in memory.

    Yield the start and length of each, and its stride and first place in memory.
    """
    flat, outer, length, stride = strides_of(shape), len(shape), 1, 1
    for dim in reversed(range(len(shape))):
        if size[dim] > 1:
            if length != flat[dim] or (length > 1 and strides[dim] != stride * length):
                break
            stride = stride if length > 1 else strides[dim]
            length *= size[dim]
        outer = dim
    for index in product(*map(range, size[:outer])):
        start = flat_index(offset, flat) + flat_index(index, flat[:outer])
        yield start, length, stride, flat_index(index, strides[:outer])
