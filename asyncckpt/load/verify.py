"""Checks every byte of a checkpoint, and that its pieces cover its tensors."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from math import prod
from queue import Empty, SimpleQueue

import numpy as np

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.finite import can_be_non_finite, count_non_finite
from asyncckpt.format.manifest import Attachment, Manifest, ShardFile, stored_pieces
from asyncckpt.format.pieces import TensorInfo, component_of
from asyncckpt.format.regions import whole
from asyncckpt.load.plan import holders, pieces_of
from asyncckpt.load.sources.base import CheckpointSource, requests
from asyncckpt.load.sources.ours import Reader
from asyncckpt.staging.buffers import pool
from asyncckpt.threads import in_parallel

Progress = Callable[[int, int], None]  # bytes done, and bytes in all
Inspect = Callable[[str, int, memoryview], None]  # a file's name, and bytes from there


def verify(
    reader: CheckpointSource,
    progress: Progress | None = None,
    inspect: Inspect | None = None,
) -> None:
    """Check every file. ``inspect`` gets each checked range, on any thread."""
    assert isinstance(reader, Reader)
    manifest = reader.manifest
    reader.fetch_indexes(range(manifest.world_size))
    indexes = [reader.index(rank) for rank in range(manifest.world_size)]
    _check_pieces(reader, manifest.tensors)
    ranks = range(manifest.world_size)
    # Each rank of a group lists the copy that the group stored, so check it just once.
    _check_pieces(
        reader, {t for rank in ranks for t in reader.saved.own(rank).values()}
    )
    files: list[ShardFile | Attachment] = [
        file for index in indexes for file in index.files
    ]
    files += manifest.attachments or ()
    reader.check_sizes(files)
    _read_all(reader, files, progress, inspect)


def _check_pieces(reader: Reader, tensors: Iterable[TensorInfo]) -> None:
    """Check that the indexes list as much of each tensor as the manifest promises."""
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
    reads = [(file, *span) for file in files for span in requests(reader, 0, file.size)]
    largest = max((stop - start for _, start, stop in reads), default=0)
    total, done, lock = sum(file.size for file in files), 0, threading.Lock()
    idle: SimpleQueue[memoryview] = SimpleQueue()

    def check(read: tuple[ShardFile | Attachment, int, int]) -> None:
        nonlocal done
        file, start, stop = read
        try:
            memory = idle.get_nowait()
        except Empty:
            memory = pool.allocate(largest).bytes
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


class ValueCheck:
    """Counts NaN and infinite values during `verify`."""

    def __init__(self, reader: Reader) -> None:
        self._manifest = reader.manifest
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._weights: set[str] = set()  # those not known to be frozen
        self._pieces: dict[str, list[tuple[TensorInfo, int, int]]] = defaultdict(list)
        ranks = range(reader.manifest.world_size)
        reader.fetch_indexes(ranks)
        for rank in ranks:
            index, own = reader.index(rank), reader.saved.own(rank)
            frozen = set(index.frozen)
            for name in index.pieces:
                tensor = own.get(name) or reader.saved.tensors.get(name)
                if not (tensor and can_be_non_finite(tensor.dtype)):
                    continue
                is_weight = tensor.kind == "weight" or name in index.weights
                if is_weight and name not in frozen:
                    self._weights.add(tensor.name)
                for piece in stored_pieces(index, tensor):
                    stop = piece.at + piece.region.numel * ITEMSIZE[tensor.dtype]
                    file = index.files[piece.file].name
                    self._pieces[file].append((tensor, piece.at, stop))

    def inspect(self, file: str, offset: int, data: memoryview) -> None:
        """Look at the values in ``data``, which lies in ``file`` from ``offset`` on."""
        stretch = np.frombuffer(data, np.uint8)
        for tensor, start, stop in self._pieces.get(file, ()):
            values = stretch[max(start - offset, 0) : max(stop - offset, 0)]
            if count := count_non_finite(values, tensor.dtype):
                with self._lock:
                    self._counts[tensor.name] += count

    def counts(self) -> dict[str, int]:
        """For each tensor of any kind that has such values, how many."""
        return dict(sorted(self._counts.items()))

    def in_trainable_weights(self) -> list[str]:
        """Return the trainable weights that have such values."""
        weights = self._weights
        if self._manifest.finite is None:  # it may not say which weights are frozen
            weights = weights & _with_moments(self._manifest) or weights
        return sorted(weights & self._counts.keys())


def _with_moments(manifest: Manifest) -> set[str]:
    """The weights that an optimizer has state for: ``<optimizer>/<weight>/<key>``."""
    names = {t.name.rpartition("/")[0] for t in manifest.tensors if t.kind == "moment"}
    # A weight that no model owns is itself named after its optimizer.
    return names | {
        name.removeprefix(f"{component_of(name, manifest.components)}/")
        for name in names
    }
