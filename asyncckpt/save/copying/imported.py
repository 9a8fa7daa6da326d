"""Writes another tool's checkpoint as one of ours, with its state_dicts as they were.

So a load fits the copy to a job just as it would fit the original.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from math import prod

from msgspec.structs import replace

from asyncckpt.format import hashes
from asyncckpt.format.manifest import (
    IndexFile,
    Manifest,
    ShardFile,
    Stored,
    encode_index,
    encode_manifest,
)
from asyncckpt.format.names import index_name, shard_name
from asyncckpt.format.regions import whole
from asyncckpt.load.assemble import map_shards, plan_shards
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.verify import ByteCount, Progress, ValueCheck, complete_crcs
from asyncckpt.load.windows import RegionReader
from asyncckpt.save.copying.ours import place_of
from asyncckpt.storage.for_save import SaveStorage
from asyncckpt.threads import in_parallel

_SAMPLED_TENSORS, _SAMPLED_ELEMENTS = 16, 256


class ImportedFiles:
    def __init__(self, source: CheckpointSource) -> None:
        self._source, self._shards = source, plan_shards(source)
        self._values = ValueCheck(source)
        self.notes: list[str] = []

    def fingerprint(self) -> str:
        """Hash the names, shapes and Python values, and a sample of the elements."""
        manifest = self._source.manifest
        tensors = [t for t in manifest.tensors if t.nbytes and t.shape]
        sample = [
            (tensor, whole(tensor.shape).between(0, _sampled(prod(tensor.shape))))
            for tensor in tensors[:: len(tensors) // _SAMPLED_TENSORS + 1]
        ]
        elements = RegionReader(self._source).read(sample)
        return hashes.digest_all((manifest.folder.encode(), *elements))

    def resembles(self, manifest: Manifest) -> bool:
        return manifest.is_imported

    def equals(self, copy: Manifest, progress: Progress | None) -> bool:
        indexes = self._files(lambda name, data: None, lambda: False, progress)
        metadata = self._source.manifest.metadata
        return (copy.indexes, bytes(copy.metadata)) == (indexes, bytes(metadata))

    def write(self, target: SaveStorage, progress: Progress | None) -> bytes:
        indexes = self._files(
            lambda name, data: target.write(f"{target.attempt.folder}/{name}", data),
            lambda: target.abandoned,
            progress,
        )
        manifest = replace(
            self._source.manifest,
            block_bytes=hashes.BLOCK_BYTES,
            indexes=indexes,
            finite=self._values.finite(),
            **place_of(target.attempt),
        )
        return encode_manifest(manifest)

    def _files(
        self,
        store: Callable[[str, memoryview], object],
        is_lent: Callable[[], bool],
        progress: Progress | None,
    ) -> list[IndexFile]:
        """Make each shard and each index, and hand it to ``store``."""
        source, shards = self._source, self._shards
        ranks = range(source.manifest.world_size)
        with source.naming_damage():  # A rank's RNG state may lie in a file of its own.
            source.fetch_indexes(ranks)
        count = ByteCount(sum(shard.size for shard in shards), progress)

        def store_shard(number: int, data: memoryview) -> ShardFile:
            self._values.see_shard(shards[number], data, only_weights=True)
            digests = hashes.block_digests(data, hashes.BLOCK_BYTES)
            store(name := shard_name(0, number), data)
            count.add(len(data))
            return ShardFile(name, len(data), digests)

        files = map_shards(source, shards, store_shard, is_lent)
        self.notes = complete_crcs(source)
        pieces = defaultdict(list)
        for number, shard in enumerate(shards):
            for tensor, region, at in shard.parts:
                pieces[tensor.name].append(Stored(number, at, region))

        def store_index(rank: int) -> IndexFile:
            index = source.index(rank)
            if rank == 0:
                index = replace(index, files=files, pieces=dict(pieces))
            data = encode_index(index)
            store(name := index_name(rank), memoryview(data))
            return IndexFile(name, len(data), hashes.digest(data))

        return in_parallel(store_index, ranks, source.storage.concurrency)


def _sampled(numel: int) -> int:
    return min(numel, _SAMPLED_ELEMENTS)
