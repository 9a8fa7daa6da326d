"""A tensor without elements, which records how code cuts, joins and reshapes it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from math import prod
from typing import Any

import torch
from msgspec.structs import replace

from asyncckpt.format.conversion import (
    Cat,
    Narrow,
    Reshape,
    Series,
    Step,
    Transpose,
    Zeros,
    nth,
    shape_of,
    spliced,
    swapped,
)
from asyncckpt.format.regions import Shape

_NOTHING = torch.empty(0, device="meta")
# Stands for whichever dtype a weight has, so that a cast to any real one is refused.
_OWN_DTYPE = torch.bits8


class UntraceableError(Exception):
    """The code did something that no ``Step`` stands for. The message names it."""


class Traced(torch.Tensor):
    """It is a ``Tensor`` only for ``isinstance``. ``_Calls`` has all that it can do."""

    step: Step
    sizes: Shape

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        call = vars(_Calls).get(name)
        if not isinstance(call, staticmethod):
            raise UntraceableError(f"calls {name} on a weight")
        return call(*args, **kwargs or {})


def traced(step: Step, sizes: Shape) -> Traced:
    tensor = torch.Tensor._make_subclass(Traced, _NOTHING)
    tensor.step, tensor.sizes = step, sizes
    return tensor


class _Calls:
    """torch's functions of the same names."""

    @staticmethod
    def shape(tensor: Traced) -> torch.Size:
        return torch.Size(tensor.sizes)

    @staticmethod
    def size(tensor: Traced, dim: int | None = None) -> torch.Size | int:
        return torch.Size(tensor.sizes) if dim is None else tensor.sizes[dim]

    @staticmethod
    def ndim(tensor: Traced) -> int:
        return len(tensor.sizes)

    @staticmethod
    def numel(tensor: Traced) -> int:
        return prod(tensor.sizes)

    @staticmethod
    def contiguous(tensor: Traced) -> Traced:
        return tensor

    @staticmethod
    def dtype(tensor: Traced) -> torch.dtype:
        return _OWN_DTYPE

    @staticmethod
    def to(tensor: Traced, *args: Any, **kwargs: Any) -> Traced:
        if [*args, *kwargs.values()] != [_OWN_DTYPE]:
            raise UntraceableError("calls to on a weight")
        return tensor

    @staticmethod
    def new_zeros(tensor: Traced, *sizes: Any) -> Traced:
        return traced(Zeros(_sizes(sizes)), _sizes(sizes))

    @staticmethod
    def chunk(tensor: Traced, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
        dim = _dim(tensor, dim)
        total = tensor.sizes[dim]
        length = -(-total // chunks)
        starts = range(0, total, length)
        return tuple(_narrow(tensor, dim, at, min(length, total - at)) for at in starts)

    @staticmethod
    def split(
        tensor: Traced, sizes: int | Sequence[int], dim: int = 0
    ) -> tuple[Traced, ...]:
        dim = _dim(tensor, dim)
        total = tensor.sizes[dim]
        if isinstance(sizes, int):
            sizes = [min(sizes, total - at) for at in range(0, total, sizes)]
        if sum(sizes) != total:
            raise ValueError("the sizes of a split do not add up")
        ends = zip(accumulate(sizes), sizes, strict=True)
        return tuple(_narrow(tensor, dim, end - size, size) for end, size in ends)

    @staticmethod
    def unbind(tensor: Traced, dim: int = 0) -> tuple[Traced, ...]:
        parts = _Calls.chunk(tensor, tensor.sizes[dim], dim)
        return tuple(_Calls.squeeze(part, dim) for part in parts)

    @staticmethod
    def squeeze(tensor: Traced, dim: int | None = None) -> Traced:
        if dim is None:
            return _Calls.reshape(tensor, [n for n in tensor.sizes if n != 1])
        dim = _dim(tensor, dim)
        return _reshape(tensor, dim, 1, ()) if tensor.sizes[dim] == 1 else tensor

    @staticmethod
    def transpose(tensor: Traced, dim0: int, dim1: int) -> Traced:
        dims = _dim(tensor, dim0), _dim(tensor, dim1)
        return traced(Transpose(tensor.step, *dims), swapped(tensor.sizes, *dims))

    @staticmethod
    def reshape(tensor: Traced, *sizes: Any) -> Traced:
        old, new = tensor.sizes, _sizes(sizes)
        new = tuple(prod(old) // -prod(new) if n == -1 else n for n in new)
        dim = 0
        while old and new and old[0] == new[0]:
            old, new, dim = old[1:], new[1:], dim + 1
        while old and new and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        return _reshape(tensor, dim, len(old), new) if old or new else tensor

    view = reshape

    @staticmethod
    def flatten(tensor: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
        dim = _dim(tensor, start_dim)
        merged = tensor.sizes[dim : _dim(tensor, end_dim) + 1]
        return _reshape(tensor, dim, len(merged), (prod(merged),))

    @staticmethod
    def unflatten(tensor: Traced, dim: int, sizes: Sequence[int], *_: None) -> Traced:
        sizes = spliced(tensor.sizes, _dim(tensor, dim), 1, tuple(sizes))
        return _Calls.reshape(tensor, sizes)

    @staticmethod
    def stack(tensors: Sequence[Traced], dim: int = 0) -> Traced:
        dim = range(len(tensors[0].sizes) + 1)[dim]
        parts = (Reshape(tensor.step, dim, 0, (1,)) for tensor in tensors)
        step = Cat(tuple(parts), dim)
        return traced(step, shape_of(step))

    @staticmethod
    def cat(tensors: Sequence[Traced], dim: int = 0) -> Traced:
        step = Cat(tuple(tensor.step for tensor in tensors), _dim(tensors[0], dim))
        return traced(step, shape_of(step))

    @staticmethod
    def __getitem__(tensor: Traced, index: Any) -> Traced:
        chosen = index if isinstance(index, tuple) else (index,)
        if sum(isinstance(item, list) for item in chosen) > 1:
            raise UntraceableError("indexes a weight with several lists")
        for dim, item in enumerate(chosen):
            places = range(tensor.sizes[dim])
            if isinstance(item, list) and all(type(at) is int for at in item):
                rows = [_narrow(tensor, dim, places[at], 1) for at in item]
                tensor = _Calls.cat(rows, dim)
            elif isinstance(item, slice) and item.step in (None, 1):
                tensor = _narrow(tensor, dim, places[item].start, len(places[item]))
            else:
                raise UntraceableError(f"indexes a weight with a {type(item).__name__}")
        return tensor


def _dim(tensor: Traced, dim: int) -> int:
    return range(len(tensor.sizes))[dim]


def _sizes(given: Sequence[Any]) -> Shape:
    """torch takes sizes as several arguments, or as one."""
    is_one = len(given) == 1 and not isinstance(given[0], int)
    sizes = tuple(given[0] if is_one else given)
    if not all(type(size) is int for size in sizes):
        raise UntraceableError("changes a weight's dtype")
    return sizes


def _narrow(tensor: Traced, dim: int, start: int, length: int) -> Traced:
    if length == tensor.sizes[dim]:
        return tensor
    step = Narrow(tensor.step, dim, start, length)
    return traced(step, spliced(tensor.sizes, dim, 1, (length,)))


def _reshape(tensor: Traced, dim: int, count: int, sizes: Shape) -> Traced:
    step = Reshape(tensor.step, dim, count, sizes)
    return traced(step, spliced(tensor.sizes, dim, count, sizes))


def as_series(steps: Iterable[tuple[str, Step]]) -> Iterator[tuple[str, Series]]:
    """Fold each run of tensors that differ only by a number into one series."""
    first, series = "", None
    for name, step in steps:
        if series and (longer := _extended(first, series, name, step)):
            series = longer
            continue
        if series:
            yield first, series
        first, series = name, Series(step)
    if series:
        yield first, series


def _extended(first: str, series: Series, name: str, step: Step) -> Series | None:
    with suppress(ValueError, StopIteration):  # The names do not differ by a number.
        if series.count == 1:
            pairs = enumerate(zip(first.split("."), name.split("."), strict=True))
            part = next(at for at, (one, other) in pairs if one != other)
            series = Series(_with_strides(series.first, step), 1, part)
        index = series.count
        if series.name(first, index) == name and nth(series.first, index) == step:
            return Series(series.first, index + 1, series.part)
    return None


def _with_strides(first: Any, second: Any) -> Step:
    """Return ``first``, with the strides that lead to ``second`` if any do."""
    step: Step = first
    if type(first) is type(second) and hasattr(first, "of"):
        step = replace(first, of=_with_strides(first.of, second.of))
        if isinstance(step, Narrow):
            return replace(step, stride=second.start - first.start)
    return step
