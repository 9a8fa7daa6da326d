"""Checks every byte of a checkpoint, and that its pieces cover its tensors."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from itertools import groupby
from math import prod
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.finite import can_be_non_finite, count_non_finite
from asyncckpt.format.manifest import Attachment, Manifest, ShardFile, stored_pieces
from asyncckpt.format.pieces import TensorInfo, component_of
from asyncckpt.format.regions import whole
from asyncckpt.format.shards import Shard
from asyncckpt.load.assemble import map_shards, plan_shards
from asyncckpt.load.plan import holders, pieces_of
from asyncckpt.load.sources.base import CheckpointSource, requests
from asyncckpt.load.sources.crcs import unchecked_notes
from asyncckpt.load.sources.files import Blob
from asyncckpt.load.sources.ours import Reader
from asyncckpt.staging.buffers import pool
from asyncckpt.threads import in_parallel

Progress = Callable[[int, int], None]  # bytes done, and bytes in all
StoredFile = ShardFile | Attachment
_File = TypeVar("_File")


class ByteCount:
    """Adds up the work of several threads, for a progress bar."""

    def __init__(self, total: int, progress: Progress | None) -> None:
        self._done, self._total, self._progress = 0, total, progress
        self._lock = threading.Lock()

    def add(self, nbytes: int) -> None:
        with self._lock:
            self._done += nbytes
            if self._progress:
                self._progress(self._done, self._total)


def verify(
    reader: CheckpointSource,
    progress: Progress | None = None,
    values: ValueCheck | None = None,
) -> list[str]:
    """Check every file, and return notes on what has no checksum.

    Of another tool's files, it reads all that a load could.
    """
    if isinstance(reader, Reader):
        _read_files(reader, checked_files(reader), progress, values)
        return []
    reader.fetch_indexes(range(reader.manifest.world_size))
    _read_tensors(reader, progress, values)
    return complete_crcs(reader)


def checked_files(reader: Reader) -> list[StoredFile]:
    """Check all but the contents of the shards and hook files, and return those."""
    manifest = reader.manifest
    ranks = range(manifest.world_size)
    reader.fetch_indexes(ranks)
    _check_pieces(reader, manifest.tensors)
    # Each rank of a group lists the copy that the group stored, so check it just once.
    _check_pieces(
        reader, {t for rank in ranks for t in reader.saved.own(rank).values()}
    )
    files: list[StoredFile] = [f for rank in ranks for f in reader.index(rank).files]
    files += manifest.attachments or ()
    reader.check_sizes(files)
    return files


def complete_crcs(source: CheckpointSource) -> list[str]:
    """Read the rest of each zip member that was read in part, and so check its CRC.

    Returns notes on what was read and has no checksum.
    """
    block, spans = source.manifest.block_bytes, []
    for member in source.partial_crcs().members:
        blob = Blob(member.file, member.at, member.size, member.crc)
        numbers = range(-(-blob.size // block))
        for is_read, run in groupby(numbers, member.blocks.__contains__):
            if not is_read:
                unread = list(run)
                stop = min((unread[-1] + 1) * block, blob.size)
                spans.append((blob, unread[0] * block, stop))
    with source.naming_damage():
        _read_spans(source, spans, lambda *_: None)
    return unchecked_notes(source.partial_crcs())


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


def _read_files(
    reader: Reader,
    files: list[StoredFile],
    progress: Progress | None,
    values: ValueCheck | None,
) -> None:
    count = ByteCount(sum(file.size for file in files), progress)

    def see(file: StoredFile, start: int, data: memoryview) -> None:
        if values:
            values.see_file(file.name, start, data)
        count.add(len(data))

    _read_spans(reader, [(file, 0, file.size) for file in files], see)


def _read_spans(
    reader: CheckpointSource,
    spans: Iterable[tuple[_File, int, int]],
    see: Callable[[_File, int, memoryview], None],
) -> None:
    reads = [(file, *part) for file, *ends in spans for part in requests(reader, *ends)]
    largest = max((stop - start for _, start, stop in reads), default=0)
    idle: SimpleQueue[memoryview] = SimpleQueue()

    def check(read: tuple[_File, int, int]) -> None:
        file, start, stop = read
        try:
            memory = idle.get_nowait()
        except Empty:
            memory = pool.allocate(largest).bytes
        reader.read_blocks(file, start, memory[: stop - start])
        see(file, start, memory[: stop - start])
        if not reader.storage.abandoned:
            idle.put(memory)

    in_parallel(check, reads, reader.storage.concurrency)


def _read_tensors(
    source: CheckpointSource, progress: Progress | None, values: ValueCheck | None
) -> None:
    planned = plan_shards(source)
    count = ByteCount(sum(shard.size for shard in planned), progress)

    def see(number: int, data: memoryview) -> None:
        if values:
            values.see_shard(planned[number], data)
        count.add(len(data))

    map_shards(source, planned, see)


class ValueCheck:
    """Counts NaN and infinite values in checked bytes, from any thread."""

    def __init__(self, reader: CheckpointSource) -> None:
        self._manifest = manifest = reader.manifest
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._weights: set[str] = set()  # those not known to be frozen
        self._pieces: dict[str, list[tuple[TensorInfo, int, int]]] = defaultdict(list)
        if manifest.is_imported:
            self._weights = {t.name for t in manifest.tensors if t.kind == "weight"}
        ranks = range(manifest.world_size if isinstance(reader, Reader) else 0)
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

    def see_file(self, file: str, offset: int, data: memoryview) -> None:
        """Look at the values in ``data``, which lies in ``file`` from ``offset`` on."""
        for tensor, start, stop in self._pieces.get(file, ()):
            self._see(tensor, data[max(start - offset, 0) : max(stop - offset, 0)])

    def see_shard(
        self, shard: Shard, data: memoryview, *, only_weights: bool = False
    ) -> None:
        for tensor, region, at in shard.parts:
            is_wanted = tensor.kind == "weight" or not only_weights
            if is_wanted and can_be_non_finite(tensor.dtype):
                self._see(tensor, data[at : at + region.numel * ITEMSIZE[tensor.dtype]])

    def _see(self, tensor: TensorInfo, data: memoryview) -> None:
        if count := count_non_finite(np.frombuffer(data, np.uint8), tensor.dtype):
            with self._lock:
                self._counts[tensor.name] += count

    def counts(self) -> dict[str, int]:
        """For each tensor of any kind that has such values, how many."""
        return dict(sorted(self._counts.items()))

    def in_trainable_weights(self) -> list[str]:
        """Return the trainable weights that have such values."""
        weights, manifest = self._weights, self._manifest
        # Then it may not say which weights are frozen.
        if manifest.finite is None or manifest.is_imported:
            weights = weights & _with_moments(manifest) or weights
        return sorted(weights & self._counts.keys())

    def finite(self) -> bool | None:
        """Judge an import, where a buffer such as a mask looks like a weight."""
        spoilt = self._weights & self._counts.keys()
        trained = self._weights & _with_moments(self._manifest)
        if trained:
            return spoilt.isdisjoint(trained)
        return True if self._weights and not spoilt else None


def _with_moments(manifest: Manifest) -> set[str]:
    """The weights that an optimizer has state for: ``<optimizer>/<weight>/<key>``."""
    names = {t.name.rpartition("/")[0] for t in manifest.tensors if t.kind == "moment"}
    # A weight that no model owns is itself named after its optimizer.
    names |= {
        name.removeprefix(f"{component_of(name, manifest.components)}/")
        for name in names
    }
    return names | {t.name for t in manifest.tensors if not names.isdisjoint(t.aliases)}
