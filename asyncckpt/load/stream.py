"""Reads whole tensors through a window of memory that does not grow with them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import prod

import torch
from torch import Tensor

from asyncckpt.format.dtypes import ITEMSIZE, torch_dtype
from asyncckpt.format.manifest import Manifest
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import Region, whole
from asyncckpt.load import transfer
from asyncckpt.load.plan import fit_window
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.staging.buffers import pool

SMALLEST_WINDOW = 64 << 20
_LARGEST_WINDOW = 1 << 30

Stretch = tuple[int, int, int]  # a tensor's place in the list, and elements from and to


def window_for(*manifests: Manifest) -> int:
    """Return a window's size. Each saved rank may cost a spare hash block."""
    blocks = max(2 * m.world_size * m.block_bytes for m in manifests)
    return min(max(blocks, SMALLEST_WINDOW), _LARGEST_WINDOW)


def windows(
    sizes: Iterable[tuple[int, int]], window_bytes: int
) -> Iterator[list[Stretch]]:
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


def read_window(
    reader: CheckpointSource, tensors: Sequence[TensorInfo], window: Sequence[Stretch]
) -> list[Tensor]:
    """The checked elements of each stretch, row-major, in a flat tensor."""
    wanted = [
        (tensors[number], whole(tensors[number].shape).between(start, stop))
        for number, start, stop in window
    ]
    return read_regions(reader, wanted)


def read_regions(
    reader: CheckpointSource, wanted: Iterable[tuple[TensorInfo, Region]]
) -> list[Tensor]:
    """The checked elements of each region, in a flat tensor."""
    found, items, block = [], [], reader.manifest.block_bytes
    for tensor, region in wanted:
        data = torch.empty(region.numel, dtype=torch_dtype(tensor.dtype), device="cpu")
        found.append(data)
        items += [
            ReadItem(tensor, part, data, part.start - region.start, live=False)
            for part in _without_gaps(tensor, region, block)
        ]
    with reader.naming_damage():
        spans = reader.plan(items)
        spans, size = fit_window(spans, transfer.window_bytes(spans), block)
        buffer = pool.allocate(size)
        for batch in transfer.batches(spans, buffer):
            transfer.fetch(reader, batch, buffer)
            transfer.fill(batch, buffer, live=False)
    return found


def _without_gaps(tensor: TensorInfo, region: Region, block: int) -> list[Region]:
    """Cut a box into its outermost slices, if whole hash blocks lie between them."""
    gap = prod(tensor.shape[1:]) - (length := prod(region.size[1:]))
    if gap * ITEMSIZE[tensor.dtype] < block or region.numel != prod(region.size):
        return [region]
    return [region.between(at, at + length) for at in range(0, region.numel, length)]
