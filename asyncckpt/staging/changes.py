"""Checks that an overlapped copy still got the state as it was at the call of ``save``.

A write through ``.data`` or NumPy moves no version counter. So a digest of each tensor
is taken at the call, and compared with the staged bytes before the commit. A GPU sums
its whole state in milliseconds. On the host that would take nearly as long as the copy,
so there the digest is a sample, except for a window, which is copied for far longer.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy
import torch
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.staging.plan import BufferPlan

LINE_BYTES = 64  # what is read at each sampled place: a cache line
_SUMS_OF_A_PART = 64  # an even number
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Bytes of the plan's buffer, as a start and a stop.
Extent = tuple[int, int]


class Versions:
    """Named tensors' version counters, which show a change made through torch."""

    def __init__(self, watched: list[tuple[str, Tensor]]) -> None:
        self._seen = watched, [tensor._version for _, tensor in watched]
        # Its `setdefault` is atomic. A lock could be held under a signal handler.
        self._first: dict[None, list[str]] = {}

    def changed(self) -> list[str]:
        """Return the tensors that had changed when this was first called."""
        pairs = zip(*self._seen, strict=True)
        found = [name for (name, tensor), seen in pairs if tensor._version != seen]
        found = self._first.setdefault(None, found)
        self._seen = [], []
        return found


class Words(NamedTuple):
    """Bytes of the plan's buffer, summed as integers of ``width`` bytes."""

    start: int
    nbytes: int
    width: int


class _Density(NamedTuple):
    lines_of_a_tensor: int  # at least
    lines_of_a_rank: int  # at least, so that a small state is sampled more densely
    longest_gap_bytes: int


# Each line costs a TLB miss, of about 100 ns. Programs seldom write to a moment.
_WEIGHTS, _OTHERS = _Density(16, 4096, 128 << 10), _Density(4, 1024, 1 << 20)


class Sample(NamedTuple):
    lines: NDArray[Any]  # a row of bytes for each place
    shifts: NDArray[Any]  # where in its line each place lies


class Sampler:
    """The places to sample in some contiguous copies. It is reused with the plan."""

    def __init__(self, plan: BufferPlan, copies: Sequence[Extent]) -> None:
        """``copies`` are in the buffer's order."""
        self._starts, self._stops = numpy.array(copies).T
        parts = (part for n in range(len(plan.files)) for part in _parts(plan, n))
        tensors = [(start, tensor.kind == "weight") for tensor, start, _ in parts]
        tensor_starts, is_weight = numpy.array(tensors).T
        # Each tensor of a flat buffer is sampled by itself, however small it is.
        edges = numpy.union1d(tensor_starts, numpy.ravel(copies))
        starts, stops = edges[:-1], edges[1:]
        copy = self._copy_at(starts)
        is_copied = (copy >= 0) & (starts < self._stops[copy])
        is_weight = is_weight[numpy.searchsorted(tensor_starts, starts, "right") - 1]
        places = [
            _spread(starts[chosen], stops[chosen], density)
            for chosen, density in (
                (is_copied & (is_weight == 1), _WEIGHTS),
                (is_copied & (is_weight == 0), _OTHERS),
            )
        ]
        self._places = numpy.sort(numpy.concatenate(places), kind="stable")
        self._copy = self._copy_at(self._places)
        self._offsets = self._places - self._starts[self._copy]

    def take(self, sources: Sequence[Tensor]) -> Sample:
        """The sample of the live tensors, one for each copy."""
        starts = numpy.array([source.data_ptr() for source in sources])
        addresses = starts[self._copy] + self._offsets
        return Sample(_read_lines(addresses), addresses & (LINE_BYTES - 1))

    def differences(
        self, sample: Sample, staged: NDArray[Any], start: int
    ) -> list[Extent]:
        """Compare one file, whose place in the plan is ``start``."""
        rows = slice(*numpy.searchsorted(self._places, (start, start + len(staged))))
        first, copy = self._places[rows] - sample.shifts[rows], self._copy[rows]
        within = first.clip(start, start + len(staged) - LINE_BYTES)
        now = sliding_window_view(staged, LINE_BYTES)[within - start]
        for row in numpy.flatnonzero(first != within):  # at the file's end
            now[row] = numpy.roll(now[row], within[row] - first[row])
        differs = now != sample.lines[rows]
        # A line may reach beyond its copy, into bytes of another tensor.
        columns = numpy.arange(LINE_BYTES)
        differs &= columns >= (self._starts[copy] - first)[:, None]
        differs &= columns < (self._stops[copy] - first)[:, None]
        places = (first + differs.argmax(1))[differs.any(1)]
        return [(at, at + 1) for at in places.tolist()]

    def _copy_at(self, places: NDArray[Any]) -> NDArray[Any]:
        return numpy.searchsorted(self._starts, places, "right") - 1


def word_bytes(tensor: Tensor) -> int:
    """The widest integers as which a contiguous tensor can be viewed."""
    ends = tensor.storage_offset() * tensor.itemsize | tensor.nbytes
    return tensor.itemsize if ends % 8 else 8


def checksums(tensor: Tensor, width: int) -> Tensor:
    """Sums of a contiguous tensor's words, one for each stretch of it.

    Integer sums do not depend on the order of adding, so a GPU and the host agree.
    """
    words = tensor.view(-1).view(_WORDS[width])
    count, length, step = _stretches(words.numel())
    # Any other dtype would first make a converted copy of the tensor.
    return words.as_strided((count, length), (step, 1)).sum(1, dtype=words.dtype).long()


def checksum_differences(
    expected: NDArray[Any], parts: Sequence[Words], staged: NDArray[Any], start: int
) -> list[Extent]:
    """Where ``parts`` lack those checksums, in the file planned at ``start``."""
    found, done = [], 0
    for at, nbytes, width in parts:
        # NumPy takes words at any alignment, and leaves torch's threads to training.
        words = staged[at - start : at - start + nbytes].view(f"i{width}")
        count, length, step = _stretches(len(words))
        sums = sliding_window_view(words, length)[::step].sum(1, dtype=words.dtype)
        for number in numpy.flatnonzero(sums != expected[done : done + count]).tolist():
            first = at + number * step * width
            found.append((first, first + length * width))
        done += count
    return found


def names_at(plan: BufferPlan, file: int, extents: Iterable[Extent]) -> list[str]:
    """The tensors of a file that have any of these bytes."""
    if not (extents := sorted(extents)):
        return []
    starts, stops = numpy.array(extents).T
    names: dict[str, None] = {}
    for tensor, start, stop in _parts(plan, file):
        before = numpy.searchsorted(starts, stop)
        if before and stops[before - 1] > start:
            names[tensor.name] = None
    return list(names)


def _stretches(words: int) -> tuple[int, int, int]:
    """How many stretches cover so many words, their length, and the step between them.

    They overlap by a few words, so that all have one length and that length is odd.
    A change of sign in an even number of words would leave their sum as it was.
    """
    if words < 2 * _SUMS_OF_A_PART**2:
        return (1, words, 1) if words % 2 else (2, words - 1, 1)
    step = words // _SUMS_OF_A_PART
    step -= (words - step) % 2 == 0
    return _SUMS_OF_A_PART, words - (_SUMS_OF_A_PART - 1) * step, step


def _parts(plan: BufferPlan, file: int) -> Iterator[tuple[TensorInfo, int, int]]:
    shard, base = plan.files[file]
    for tensor, region, at in shard.parts:
        yield tensor, base + at, base + at + region.numel * ITEMSIZE[tensor.dtype]


def _spread(
    starts: NDArray[Any], stops: NDArray[Any], density: _Density
) -> NDArray[Any]:
    """Places at even steps, from the first byte of each extent to its last."""
    lengths = stops - starts
    gap = int(lengths.sum()) // density.lines_of_a_rank
    gap = min(max(gap, 1), density.longest_gap_bytes)
    counts = numpy.minimum(
        lengths // LINE_BYTES + 2, lengths // gap + density.lines_of_a_tensor
    )
    extent = numpy.repeat(numpy.arange(len(counts)), counts)
    number = numpy.arange(len(extent)) - (counts.cumsum() - counts)[extent]
    steps = number * (lengths - 1)[extent] // (counts - 1)[extent]
    return numpy.asarray(starts[extent] + steps)


def _read_lines(addresses: NDArray[Any]) -> NDArray[Any]:
    """The aligned line around each address. The caller keeps that memory alive.

    One gather serves all tensors. A torch call for each would double the stall.
    """
    numbers = addresses // LINE_BYTES
    low = int(numbers.min())
    first = (ctypes.c_char * LINE_BYTES).from_address(low * LINE_BYTES)
    # The view spans unmapped gaps. It gets no name, so that no debugger tries to print
    # it.
    lines: NDArray[Any] = as_strided(
        numpy.frombuffer(memoryview(first), f"V{LINE_BYTES}"),
        (int(numbers.max()) - low + 1,),
        (LINE_BYTES,),
    ).take(numbers - low)
    return lines.view(numpy.uint8).reshape(-1, LINE_BYTES)
