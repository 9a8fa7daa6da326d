"""Counts and measures the differences between tensors, a window at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from asyncckpt.format.dtypes import SAFETENSORS_NAME
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.load import windows
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.verify import Progress

_ELEMENTS_AT_ONCE = 1 << 20  # Each is held several times over, in double precision.


@dataclass
class Difference:
    """``kind`` is added, removed, shape, dtype, values, state, per-rank or unread."""

    name: str
    kind: str
    detail: str
    changed: int | None = None  # elements
    max_abs: float | None = None
    relative: float | None = None  # the difference's norm over the first tensor's
    rank: int | None = None  # None for a shared tensor, and for rank 0's own


@dataclass
class Tally:
    changed: int = 0
    max_abs: float = 0.0
    squares: float = 0.0
    first_squares: float = 0.0

    def add(self, one: Tensor, other: Tensor, has_numbers: bool) -> None:
        if one.dtype == other.dtype:  # by bits: NaN equals itself, and -0.0 is not 0.0
            a, b = (part.view(torch.uint8).view(len(part), -1) for part in (one, other))
            unequal = None if torch.equal(a, b) else (a != b).any(dim=1)
        else:
            unequal = _wide(one) != _wide(other)
        if unequal is not None:
            self.changed += int(unequal.count_nonzero())
        if not has_numbers:
            return
        wide = _wide(one)
        self.first_squares += float(torch.linalg.vector_norm(wide).square())
        if unequal is not None:
            gaps = (wide - _wide(other)).abs().masked_fill_(~unequal, 0)
            largest = float(gaps.max())
            if largest > self.max_abs or math.isnan(largest):
                self.max_abs = largest
            self.squares += float(gaps.dot(gaps))

    def difference(self, name: str, one: TensorInfo, other: TensorInfo) -> Difference:
        kind, detail = "values", f"{self.changed:,} of {math.prod(one.shape):,} values"
        if one.dtype != other.dtype:
            kind, detail = "dtype", f"{one.dtype} to {other.dtype}, {detail}"
        if one.dtype not in SAFETENSORS_NAME:
            return Difference(name, kind, detail, self.changed)
        relative = None
        if self.first_squares:
            relative = math.sqrt(self.squares / self.first_squares)
        return Difference(name, kind, detail, self.changed, self.max_abs, relative)


def _wide(part: Tensor) -> Tensor:
    return part.to(torch.complex128 if part.is_complex() else torch.float64)


def tally_pairs(
    first: CheckpointSource,
    second: CheckpointSource,
    pairs: list[tuple[TensorInfo, TensorInfo]],
    progress: Progress | None,
) -> list[Tally]:
    ones, others = [one for one, _ in pairs], [other for _, other in pairs]
    tallies = [Tally() for _ in pairs]
    done, total = 0, sum(tensor.nbytes for tensor in ones)
    readers = windows.RegionReader(first), windows.RegionReader(second)
    window_bytes = windows.window_for(first, second)
    for window in windows.cut((windows.size_of(*p) for p in pairs), window_bytes):
        for (number, _, _), one, other in zip(
            window,
            _read(readers[0], ones, window),
            _read(readers[1], others, window),
            strict=True,
        ):
            has_numbers = ones[number].dtype in SAFETENSORS_NAME
            for at in range(0, len(one), _ELEMENTS_AT_ONCE):
                part = slice(at, at + _ELEMENTS_AT_ONCE)
                tallies[number].add(one[part], other[part], has_numbers)
            done += one.nbytes
        if progress:
            progress(done, total)
    return tallies


def _read(
    reader: windows.RegionReader,
    tensors: list[TensorInfo],
    window: list[windows.Stretch],
) -> list[Tensor]:
    wanted = [
        (tensors[number], whole(tensors[number].shape).between(start, stop))
        for number, start, stop in window
    ]
    parts = zip(wanted, reader.read(wanted), strict=True)
    return [windows.as_tensor(data, tensor.dtype) for (tensor, _), data in parts]
