"""Checks every byte of a checkpoint, and that its pieces cover its tensors."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Callable, Iterable
from math import prod
from queue import Empty, SimpleQueue

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.manifest import Attachment, ShardFile
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.load.plan import holders, pieces_of
from asyncckpt.load.reader import Reader
from asyncckpt.storage import in_parallel

Progress = Callable[[int, int], None]  # bytes done, and bytes in all
Inspect = Callable[[str, int, memoryview], None]  # a file's name, and bytes from there


def verify(
    reader: Reader, progress: Progress | None = None, inspect: Inspect | None = None
) -> None:
    """``inspect`` is given each stretch that has passed its hash, on any thread."""
    manifest = reader.manifest
    reader.fetch_indexes(range(manifest.world_size))
    indexes = [reader.index(rank) for rank in range(manifest.world_size)]
    _check_pieces(reader, manifest.tensors)
    for rank in range(manifest.world_size):
        _check_pieces(reader, reader.saved.own(rank).values())
    files: list[ShardFile | Attachment] = [
        file for index in indexes for file in index.files
    ]
    files += manifest.attachments or ()
    reader.check_sizes(files)
    _read_all(reader, files, progress, inspect)


def _check_pieces(reader: Reader, tensors: Iterable[TensorInfo]) -> None:
    """The indexes must list as much of each tensor as the manifest promises."""
    for tensor in tensors:
        held_by = holders(reader.manifest, tensor, whole(tensor.shape))
        count = sum(
            piece.region.numel
            for rank, position in held_by
            for piece in pieces_of(reader.saved, tensor, rank, position)
        )
        # Of the other kinds, a rank without a rule stores only what it holds.
        if count != prod(tensor.shape) and tensor.kind in ("counter", "value"):
            raise DamagedCheckpointError(f"it lacks the contents of {tensor.name}")


def _read_all(
    reader: Reader,
    files: list[ShardFile | Attachment],
    progress: Progress | None,
    inspect: Inspect | None,
) -> None:
    reads = [(file, *span) for file in files for span in reader.requests(0, file.size)]
    largest = max((stop - start for _, start, stop in reads), default=0)
    total, done, lock = sum(file.size for file in files), 0, threading.Lock()
    idle: SimpleQueue[memoryview] = SimpleQueue()

    def check(read: tuple[ShardFile | Attachment, int, int]) -> None:
        nonlocal done
        file, start, stop = read
        try:
            memory = idle.get_nowait()
        except Empty:
            memory = memoryview(mmap.mmap(-1, largest, flags=mmap.MAP_PRIVATE))
        reader.read_blocks(file, start, memory[: stop - start])
        if inspect:
            inspect(file.name, start, memory[: stop - start])
        if not reader.storage.abandoned:
            idle.put(memory)
        with lock:
            done += stop - start
            if progress:
                progress(done, total)

    in_parallel(check, reads, reader.storage.concurrency)
