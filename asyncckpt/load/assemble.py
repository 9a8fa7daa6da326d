"""Puts another tool's tensors together as shards of ours, in memory that is reused."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from queue import Empty, SimpleQueue
from typing import TypeVar

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import shards
from asyncckpt.format.dtypes import ITEMSIZE, carrier, torch_dtype
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import Region, whole
from asyncckpt.format.shards import Shard
from asyncckpt.load import stream, transfer
from asyncckpt.load.plan import fit_window
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.log import size_text
from asyncckpt.staging.buffers import Buffer, pool
from asyncckpt.threads import in_parallel

_T = TypeVar("_T")
_LARGEST_SHARD = 512 << 20
_MEMORY_BYTES = 384 << 20  # for all the shards in hand, and the ranges read for them
# The hashes of more would not fit an index. An expanded tensor can claim any size.
_MOST_BYTES = 16 << 40

Placed = tuple[TensorInfo, Region, int]  # and the byte at which it goes


class RegionReader:
    """Reads checked regions through one buffer. It serves one thread at a time."""

    def __init__(self, source: CheckpointSource) -> None:
        self._source = source
        self._buffer: Buffer | None = None

    def read_into(self, regions: Iterable[Placed], out: Buffer) -> None:
        """Lay each region's elements into ``out``, row-major."""
        items = []
        for tensor, region, at in regions:
            data = out.typed(torch_dtype(carrier(tensor.dtype)))
            at //= ITEMSIZE[tensor.dtype]
            items.append(ReadItem(tensor, region, data, at, live=False))
        self.read(items)

    def read(self, items: Sequence[ReadItem]) -> None:
        source, block = self._source, self._source.manifest.block_bytes
        with source.naming_damage():
            spans = source.plan(items)
            size = transfer.window_bytes(spans)
            if not self._buffer or self._buffer.nbytes < size:
                self._buffer = None
                # The next window may take a few more blocks. Untouched pages are free.
                spans, size = fit_window(spans, size + size // 4, block)
                self._buffer = pool.allocate(size)
            buffer = self._buffer
            for batch in transfer.batches(spans, buffer):
                transfer.fetch(source, batch, buffer)
                if source.storage.abandoned:
                    self._buffer = None
                transfer.fill(batch, buffer, live=False)


def plan_shards(source: CheckpointSource) -> list[Shard]:
    """Return files that hold every tensor whole, as the rules of an import say."""
    manifest = source.manifest
    if manifest.nbytes > _MOST_BYTES:
        raise UnsupportedStateError(
            f"The tensors of {source.storage.location / source.folder.name} take "
            f"{size_text(manifest.nbytes)}, and one process reads at most "
            f"{size_text(_MOST_BYTES)}. Load it into a job, and save it from there."
        )
    parts = ((tensor, whole(tensor.shape)) for tensor in manifest.tensors)
    return list(shards.pack(parts, min(stream.window_for(manifest), _LARGEST_SHARD)))


def map_shards(
    source: CheckpointSource,
    planned: list[Shard],
    function: Callable[[int, memoryview], _T],
    is_lent: Callable[[], bool] = lambda: False,
) -> list[_T]:
    """Call ``function`` with each shard's number and bytes, on several threads.

    While one thread is in ``function``, others read. ``is_lent`` says whether a call
    that has returned may still read the bytes that it was given.
    """
    largest = max((shard.size for shard in planned), default=1)
    idle: SimpleQueue[tuple[RegionReader, Buffer]] = SimpleQueue()

    def assemble(number: int) -> _T:
        try:
            reader, buffer = idle.get_nowait()
        except Empty:
            reader, buffer = RegionReader(source), pool.allocate(largest)
        shard = planned[number]
        buffer.bytes[: len(shard.header)] = shard.header
        reader.read_into(shard.parts, buffer)
        result = function(number, buffer.bytes[: shard.size])
        if not is_lent():
            idle.put((reader, buffer))
        return result

    workers = min(max(round(_MEMORY_BYTES / 2 / largest), 2), 4)
    return in_parallel(assemble, range(len(planned)), workers)
