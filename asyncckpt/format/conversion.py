"""How a tensor in a model's original files is put together from the model's weights.

Each step only moves elements, so any box of the result can be read on its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from asyncckpt.format.limits import MAX_DIMS, MAX_INT
from asyncckpt.format.regions import Shape

_MAX_STEPS = 16


class _Step(Struct, frozen=True, array_like=True, tag=str.lower):
    pass


class Weight(_Step, frozen=True):
    name: str
    shape: Shape


class Zeros(_Step, frozen=True):
    shape: Shape


class Narrow(_Step, frozen=True):
    of: Step
    dim: int
    start: int
    length: int
    stride: int = 0  # added to `start` for each further tensor of a series


class Transpose(_Step, frozen=True):
    of: Step
    dim: int
    other: int


class Reshape(_Step, frozen=True):
    """``count`` dimensions, from ``dim`` on, become ``sizes``."""

    of: Step
    dim: int
    count: int
    sizes: Shape


class Cat(_Step, frozen=True):
    parts: tuple[Step, ...]
    dim: int


Step: TypeAlias = Weight | Zeros | Narrow | Transpose | Reshape | Cat


class Series(Struct, frozen=True, omit_defaults=True):
    """``count`` tensors, such as one for each expert, filed under the first one's name.

    Their names count upwards in the dotted part number ``part``.
    """

    first: Step
    count: int = 1
    part: int = 0

    def name(self, first: str, index: int) -> str:
        if not index:
            return first
        parts = first.split(".")
        stem = parts[self.part].rstrip("0123456789")
        parts[self.part] = f"{stem}{int(parts[self.part][len(stem) :]) + index}"
        return ".".join(parts)


def nth(step: Step, index: int) -> Step:
    """Return tensor number ``index`` of the series that begins with ``step``."""
    if isinstance(step, Weight | Zeros):
        return step
    if isinstance(step, Cat):
        return Cat(tuple(nth(part, index) for part in step.parts), step.dim)
    if isinstance(step, Narrow):
        start = step.start + index * step.stride
        return Narrow(nth(step.of, index), step.dim, start, step.length)
    return replace(step, of=nth(step.of, index))


def weights_in(step: Step) -> Iterator[Weight]:
    if isinstance(step, Weight):
        yield step
    elif isinstance(step, Cat):
        for part in step.parts:
            yield from weights_in(part)
    elif not isinstance(step, Zeros):
        yield from weights_in(step.of)


def shape_of(step: Step, depth: int = 0) -> Shape:
    """Return the result's shape. Raise ``ValueError`` if the steps do not fit."""
    _require(depth < _MAX_STEPS)
    if isinstance(step, Weight | Zeros):
        return _checked(step.shape)
    if isinstance(step, Cat):
        shapes, dim = [shape_of(part, depth + 1) for part in step.parts], step.dim
        _require(bool(shapes) and all(0 <= dim < len(shape) for shape in shapes))
        _require(len({spliced(shape, dim, 1, ()) for shape in shapes}) == 1)
        return spliced(shapes[0], dim, 1, (sum(shape[dim] for shape in shapes),))
    shape, dim = shape_of(step.of, depth + 1), step.dim
    if isinstance(step, Reshape):
        _require(0 <= dim <= dim + step.count <= len(shape))
        _require(prod(shape[dim : dim + step.count]) == prod(_checked(step.sizes)))
        return _checked(spliced(shape, dim, step.count, step.sizes))
    _require(0 <= dim < len(shape))
    if isinstance(step, Narrow):
        _require(0 <= step.start <= step.start + step.length <= shape[dim])
        return spliced(shape, dim, 1, (step.length,))
    _require(0 <= step.other < len(shape))
    return swapped(shape, dim, step.other)


def spliced(shape: Shape, dim: int, count: int, new: Shape) -> Shape:
    return (*shape[:dim], *new, *shape[dim + count :])


def swapped(shape: Shape, dim: int, other: int) -> Shape:
    sizes = list(shape)
    sizes[dim], sizes[other] = sizes[other], sizes[dim]
    return tuple(sizes)


def _checked(shape: Shape) -> Shape:
    _require(len(shape) <= MAX_DIMS and all(0 <= n <= MAX_INT for n in shape))
    return shape


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError("the steps of a conversion do not fit together")
