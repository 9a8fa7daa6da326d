"""Reads a window from each of several checkpoints in turn, and gives their mean.

Its memory is that of a few windows, however many checkpoints there are.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import tee

import numpy as np
import torch
from torch import Tensor

from asyncckpt.errors import MismatchError, format_truncated
from asyncckpt.exporting.elements import Asked, RegionData
from asyncckpt.exporting.members import ExportSource
from asyncckpt.exporting.model import StoredModel
from asyncckpt.format.dtypes import ITEMSIZE, WIDEST, is_float
from asyncckpt.format.finite import all_finite
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.load import windows
from asyncckpt.load.windows import as_tensor

_CHUNK = 1 << 16  # elements; their temporaries stay in the CPU's cache
_COUNTERS = ("bool", "int64", "uint64")
_MAYBE_PACKED = ("int16", "uint16", "int32", "uint32")  # as a matrix, such as GPTQ's


class MeanReader:
    """``members`` are newest first. ``tensors`` has each one's, by the plan's keys."""

    def __init__(
        self,
        members: Sequence[ExportSource],
        tensors: Sequence[dict[str, TensorInfo]],
        model: StoredModel,
    ) -> None:
        self._members, self._tensors = members, tensors
        self._rules = {key: _rule(model, key) for key in tensors[0]}
        self._memory = windows.Scratch()
        self._from_newest: dict[str, None] = {}
        self.window_bytes = windows.window_for(*(each.reader for each in members))

    def itemsize(self, key: str) -> int:
        # So the sums, in float64, take two windows at most.
        return max(4, *(ITEMSIZE[each[key].dtype] for each in self._tensors))

    def read(self, asked: Iterable[Sequence[Asked]]) -> Iterator[list[RegionData]]:
        planned, ahead = tee(asked)
        reads = windows.read_in_turn(
            (member.reader, [(tensors[key], region) for key, region in window])
            for window in ahead
            for member, tensors in zip(self._members, self._tensors, strict=True)
        )
        for window in planned:
            sums = self._begin(window, next(reads))
            for number in range(1, len(self._members)):
                for (key, _), total, data in zip(
                    window, sums, next(reads), strict=True
                ):
                    self._add(key, total, number, data)
            yield [total.mean() for total in sums]

    def warnings(self) -> list[str]:
        # Batch norm's count does not change what the model computes.
        names = [n for n in self._from_newest if not n.endswith("num_batches_tracked")]
        if not names:
            return []
        return [
            "These buffers differ between the checkpoints and have no mean, so they "
            f"are those of {self._members[0].place}: {format_truncated(names, 3)}."
        ]

    def _begin(self, window: Sequence[Asked], read: list[memoryview]) -> list[_Sum]:
        sizes = [
            region.numel * (16 if self._tensors[0][key].dtype == "complex64" else 8)
            for key, region in window
        ]
        memory, sums, at = self._memory.take(sum(sizes) + WIDEST * len(sizes)), [], 0
        for (key, _), size, data in zip(window, sizes, read, strict=True):
            first = RegionData(data, self._tensors[0][key].dtype)
            sums.append(_Sum(memory[at : at + size], first))
            at += -(-size // WIDEST) * WIDEST
        return sums

    def _add(self, key: str, total: _Sum, number: int, data: memoryview) -> None:
        part, rule = (
            RegionData(data, self._tensors[number][key].dtype),
            self._rules[key],
        )
        if total.repeats(part):
            return
        newest, member = self._members[0], self._members[number]
        if rule == "newest":
            self._from_newest[key] = None
        elif rule == "equal":
            raise MismatchError(
                f"Cannot average {key} ({part.dtype}): it differs between "
                f"{newest.place} and {member.place}, and quantised or integer weights "
                "have no mean. Export one checkpoint, or save the weights unquantised."
            )
        elif spoilt := total.add(part):
            raise MismatchError(
                f"Cannot average {(member if spoilt == 'added' else newest).place}: "
                f"its {key} has NaN or infinite values, which would spoil the mean. "
                "Choose other steps: `asyncckpt verify` shows which are finite."
            )


def _rule(model: StoredModel, key: str) -> str:
    """Say what to do if a tensor differs: take the mean or the newest, or refuse."""
    tensor = model.tensors[key]
    # bitsandbytes may pack its 4-bit values into floats, with their scales under them.
    if f"{key}.absmax" in model.tensors or key.rpartition(".")[0] in model.tensors:
        return "equal"
    if is_float(tensor.dtype) or tensor.dtype == "complex64":
        return "mean"
    is_counter = tensor.dtype in _COUNTERS or (
        tensor.dtype in _MAYBE_PACKED and len(tensor.shape) < 2
    )
    is_state = key.endswith("_extra_state") or (is_counter and tensor.kind != "weight")
    return "newest" if is_state else "equal"


class _Sum:
    """Holds the first part's own bytes until another differs, and then a float64 sum.

    So what is equal in all checkpoints keeps its very bits, whatever they mean.
    """

    def __init__(self, memory: memoryview, first: RegionData) -> None:
        self._memory, self._count = memory, 1
        self._first: RegionData | None = RegionData(
            memory[: len(first.data)], first.dtype
        )
        self._first.data[:] = first.data
        self._is_complex = first.dtype == "complex64"
        self._is_finite = True
        self._is_mean = False  # whether it has been divided by the count already

    def repeats(self, part: RegionData) -> bool:
        """Count ``part`` if it has the same bytes as all so far."""
        first = self._first
        if not (first and first.dtype == part.dtype and _equal(first.data, part.data)):
            return False
        self._count += 1
        return True

    def add(self, part: RegionData) -> str:
        """Return which of the two, "added" or "first", has a value that spoils it."""
        total, values = as_tensor(self._memory, "float64"), _real(part)
        if first := self._first:
            self._is_finite, self._first = _is_finite(first), None
            self._is_mean = first.dtype == "float64"
            narrow, times = _real(first), 1 if self._is_mean else self._count
            for at in reversed(_chunks(total)):  # It grows in place.
                total[at] = narrow[at].double() * times
        is_finite = self._is_finite and _is_finite(part)
        self._count += 1
        for at in _chunks(total):
            so_far, more = total[at], values[at].double()
            if not is_finite:  # An infinity that all have, as in a mask, may stay.
                unequal = so_far != more
                if (unequal & ~more.isfinite()).any():
                    return "added"
                if (unequal & ~so_far.isfinite()).any():
                    return "first"
            if self._is_mean:  # A sum of float64 would round even equal elements.
                moved = so_far + (more / self._count - so_far / self._count)
                so_far.copy_(so_far.where(so_far == more, moved))
            else:
                so_far += more
        return ""

    def mean(self) -> RegionData:
        if self._first:
            return self._first
        if not self._is_mean:
            as_tensor(self._memory, "float64").div_(self._count)
        return RegionData(self._memory, "complex128" if self._is_complex else "float64")


def _chunks(tensor: Tensor) -> list[slice]:
    return [slice(at, at + _CHUNK) for at in range(0, len(tensor), _CHUNK)]


def _real(part: RegionData) -> Tensor:
    return as_tensor(part.data, "float32" if part.dtype == "complex64" else part.dtype)


def _is_finite(part: RegionData) -> bool:
    return all_finite(np.frombuffer(part.data, np.uint8), part.dtype)


def _equal(one: memoryview, other: memoryview) -> bool:
    dtype = "uint8" if len(one) % 8 else "int64"
    return torch.equal(as_tensor(one, dtype), as_tensor(other, dtype))
