"""Puts another tool's tensors together as shards of ours, in memory that is reused."""

from __future__ import annotations

from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TypeVar

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import shards
from asyncckpt.format.regions import whole
from asyncckpt.format.shards import Shard
from asyncckpt.load import windows
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.windows import RegionReader
from asyncckpt.log import size_text
from asyncckpt.staging.buffers import pool
from asyncckpt.threads import in_parallel

_T = TypeVar("_T")
_LARGEST_SHARD = 512 << 20
_MEMORY_BYTES = 384 << 20  # for all the shards in hand, and the ranges read for them
# The hashes of more would not fit an index. An expanded tensor can claim any size.
_MOST_BYTES = 16 << 40


def plan_shards(source: CheckpointSource) -> list[Shard]:
    """Return files that hold every tensor whole, as the rules of an import say."""
    manifest = source.manifest
    if manifest.nbytes > _MOST_BYTES:
        raise UnsupportedStateError(
            f"The tensors of {source.place} take "
            f"{size_text(manifest.nbytes)}, and one process reads at most "
            f"{size_text(_MOST_BYTES)}. Load it into a job, and save it from there."
        )
    parts = ((tensor, whole(tensor.shape)) for tensor in manifest.tensors)
    # The files must not depend on where the source lies, or two copies would differ.
    spare_blocks = 2 * manifest.world_size * manifest.block_bytes
    file_bytes = min(max(windows.SMALLEST_WINDOW, spare_blocks), _LARGEST_SHARD)
    return list(shards.pack(parts, file_bytes))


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
    idle: SimpleQueue[tuple[RegionReader, memoryview]] = SimpleQueue()

    def assemble(number: int) -> _T:
        try:
            reader, buffer = idle.get_nowait()
        except Empty:
            reader, buffer = RegionReader(source), pool.allocate(largest).bytes
        shard = planned[number]
        buffer[: len(shard.header)] = shard.header
        reader.read_into(shard.parts, buffer)
        result = function(number, buffer[: shard.size])
        if not is_lent():
            idle.put((reader, buffer))
        return result

    workers = min(max(round(_MEMORY_BYTES / 2 / largest), 2), 4)
    return in_parallel(assemble, range(len(planned)), workers)
