"""Reads whole tensors through a window of memory that does not grow with them.

It needs no torch, whose import takes longer than exporting a small model.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from asyncckpt.format.dtypes import ITEMSIZE, WIDEST, torch_dtype
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import Region, Shape
from asyncckpt.load.plan import Span, batches, buffer_bytes, fit_window, in_buffer
from asyncckpt.load.sources.base import CheckpointSource, requests
from asyncckpt.staging.buffers import pool
from asyncckpt.threads import Task, in_parallel

if TYPE_CHECKING:
    from torch import Tensor

SMALLEST_WINDOW = 64 << 20
_LARGEST_WINDOW = 1 << 30
_FEWEST_BLOCKS = 16
_BUFFER_BYTES = 256 << 20  # of ranges read at once, unless a single one is longer

Stretch = tuple[int, int, int]  # a tensor's place in the list, and elements from and to
Wanted = tuple[TensorInfo, Region]
Placed = tuple[TensorInfo, Region, int]  # with the byte at which it goes


def window_for(*sources: CheckpointSource) -> int:
    """Return a window's size. Each saved rank may cost a spare hash block."""
    sizes: list[int] = []
    for source in sources:
        block, least = source.manifest.block_bytes, SMALLEST_WINDOW
        if source.storage.location.is_local:  # It needs no deep queue of requests.
            least = min(least, _FEWEST_BLOCKS * block)
        sizes += least, 2 * source.manifest.world_size * block
    return min(max(sizes), _LARGEST_WINDOW)


def cut(sizes: Iterable[tuple[int, int]], window_bytes: int) -> Iterator[list[Stretch]]:
    """Cut tensors, each given as its elements and their size, into windows."""
    window: list[Stretch] = []
    room = window_bytes
    for number, (numel, itemsize) in enumerate(sizes):
        start = 0
        while start < numel:
            if room < itemsize:
                yield window
                window, room = [], window_bytes
            stop = min(numel, start + room // itemsize)
            window.append((number, start, stop))
            room -= (stop - start) * itemsize
            start = stop
    if window:
        yield window


def size_of(*alike: TensorInfo) -> tuple[int, int]:
    """Return the count and size of elements, for tensors read side by side."""
    return prod(alike[0].shape), max(ITEMSIZE[tensor.dtype] for tensor in alike)


class Scratch:
    """Memory that is used again and again, since fresh pages cost more than a copy."""

    def __init__(self) -> None:
        self.bytes = memoryview(b"")

    def take(self, nbytes: int) -> memoryview:
        if len(self.bytes) < max(nbytes, 1):
            self.drop()
            # The next window may be a little larger. Untouched pages are free.
            self.bytes = pool.allocate(nbytes + nbytes // 4).bytes
        return self.bytes[:nbytes]

    def drop(self) -> None:
        self.bytes = memoryview(b"")


class _RowMajor:
    """Stands for the memory of a read item. A plan asks it only this."""

    @staticmethod
    def is_contiguous() -> bool:
        return True


class RegionReader:
    """Reads checked regions, each row-major. It serves one thread at a time."""

    def __init__(self, source: CheckpointSource, ranges: Scratch | None = None) -> None:
        self._source = source
        self._ranges, self._out = ranges or Scratch(), Scratch()

    def read(
        self, wanted: Iterable[Wanted], out: Scratch | None = None
    ) -> list[memoryview]:
        """Return each region's bytes, which the next read into ``out`` overwrites."""
        placed, ends, size = [], [], 0
        for tensor, region in wanted:
            placed.append((tensor, region, at := -(-size // WIDEST) * WIDEST))
            size = at + region.numel * ITEMSIZE[tensor.dtype]
            ends.append((at, size))
        memory = (out or self._out).take(size)
        self.read_into(placed, memory)
        return [memory[start:stop] for start, stop in ends]

    def read_into(self, regions: Iterable[Placed], out: memoryview) -> None:
        source, block = self._source, self._source.manifest.block_bytes
        items = [
            ReadItem(
                tensor,
                part,
                _RowMajor,
                at // ITEMSIZE[tensor.dtype] + part.start - region.start,
                live=False,
            )
            for tensor, region, at in regions
            for part in _without_gaps(tensor, region, block)
        ]
        with source.naming_damage():
            spans = source.plan(items)
            sizes = [buffer_bytes([span]) for span in spans]
            size = min(sum(sizes), max([_BUFFER_BYTES, *sizes]))
            if size > len(self._ranges.bytes):
                spans, size = fit_window(spans, size, block)
            for batch in batches(spans, size):
                self._fetch(list(in_buffer(batch)), self._ranges.take(size), out)

    def _fetch(
        self, batch: list[tuple[Span, int]], memory: memoryview, out: memoryview
    ) -> None:
        source = self._source
        reads = [
            (span.file, start, memory[shift + start : shift + stop])
            for span, shift in batch
            for start, stop in requests(source, span.start, span.stop)
        ]
        workers = source.storage.read_concurrency
        in_parallel(lambda read: source.read_blocks(*read), reads, workers)
        if source.storage.abandoned:  # A read that was given up may yet write there.
            self._ranges.drop()
        for span, shift in batch:
            for copy in span.copies:
                item, move = copy.item, copy.move
                view = partial(_view, ITEMSIZE[item.tensor.dtype], move.size)
                at = (item.at + move.live_start) * ITEMSIZE[item.tensor.dtype]
                stored = view(memory, shift + copy.start, move.stored_strides)
                np.copyto(view(out, at, move.live_strides), stored)


def read_ahead(
    source: CheckpointSource, windows: Iterable[Sequence[Wanted]]
) -> Iterator[list[memoryview]]:
    """Yield each window's regions, and meanwhile read the next window's."""
    return read_in_turn((source, wanted) for wanted in windows)


def read_in_turn(
    windows: Iterable[tuple[CheckpointSource, Sequence[Wanted]]],
) -> Iterator[list[memoryview]]:
    """`read_ahead` for windows of several sources, which all use the same memory."""
    ranges, outs = Scratch(), cycle((Scratch(), Scratch()))
    results: list[list[memoryview] | BaseException] = []

    def read(source: CheckpointSource, wanted: Sequence[Wanted], out: Scratch) -> None:
        try:
            results.append(RegionReader(source, ranges).read(wanted, out))
        except BaseException as error:
            results.append(error)

    def result() -> list[memoryview]:
        task.join()
        if isinstance(found := results.pop(), BaseException):
            raise found
        return found

    task, is_first = Task("asyncckpt-io", lambda: None), True
    try:
        for source, wanted in windows:
            before = None if is_first else result()
            task = Task("asyncckpt-io", partial(read, source, wanted, next(outs)))
            if not task.start():
                task.run_here()
            if before is not None:
                yield before
            is_first = False
        if not is_first:
            yield result()
    finally:
        task.cancel()


def as_tensor(data: memoryview, dtype: str) -> Tensor:
    """Return a flat tensor on the same memory."""
    import torch

    if not data:
        return torch.empty(0, dtype=torch_dtype(dtype), device="cpu")
    return torch.frombuffer(data, dtype=torch.uint8).view(torch_dtype(dtype))


def _view(
    itemsize: int, size: Shape, memory: memoryview, at: int, strides: Shape
) -> np.ndarray[Shape, np.dtype[np.generic]]:
    dtype = f"u{itemsize}" if itemsize <= 8 else f"V{itemsize}"
    return np.ndarray(size, dtype, memory, at, [n * itemsize for n in strides])


def _without_gaps(tensor: TensorInfo, region: Region, block: int) -> list[Region]:
    """Cut a box into its outermost slices, if whole hash blocks lie between them."""
    gap = prod(tensor.shape[1:]) - (length := prod(region.size[1:]))
    if gap * ITEMSIZE[tensor.dtype] < block or region.numel != prod(region.size):
        return [region]
    return [region.between(at, at + length) for at in range(0, region.numel, length)]
