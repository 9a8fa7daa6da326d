"""Copies a checkpoint of ours file by file. Only its manifest changes."""

from __future__ import annotations

import time
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
from msgspec import Raw

from asyncckpt.format import hashes
from asyncckpt.format.limits import MAX_JSON_BYTES
from asyncckpt.format.manifest import Manifest, decode_index, decode_manifest
from asyncckpt.format.names import MANIFEST, Attempt
from asyncckpt.format.shards import FILE_BYTES
from asyncckpt.load.sources.base import requests
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.verify import ByteCount, Progress, StoredFile, checked_files
from asyncckpt.staging.buffers import pool
from asyncckpt.storage.catalog import gone, rereading
from asyncckpt.storage.drafts import open_drafts
from asyncckpt.storage.for_save import SaveStorage
from asyncckpt.threads import in_parallel

_MEMORY_BYTES = 3 * FILE_BYTES  # for all the files in hand


def place_of(attempt: Attempt) -> dict[str, Any]:
    """Return the fields of a manifest that belong to its place in a run."""
    return {
        "folder": attempt.folder,
        "serial": attempt.serial,
        "lineage": attempt.lineage,
        "time": time.time(),
    }


class OurFiles:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.notes: list[str] = []

    def fingerprint(self) -> str:
        return hashes.digest(msgspec.json.encode(_contents(self._reader.manifest)))

    def resembles(self, manifest: Manifest) -> bool:
        return _contents(manifest) == _contents(self._reader.manifest)

    def equals(self, copy: Manifest, progress: Progress | None) -> bool:
        return self.resembles(copy)

    def write(self, target: SaveStorage, progress: Progress | None) -> bytes:
        reader, folder = self._reader, target.attempt.folder
        with reader.naming_damage():
            fields = rereading(self._manifest_fields)
            files = checked_files(reader)
        fields.pop("follows", None)  # A copy of a local checkpoint stands alone.
        count = ByteCount(sum(file.size for file in files), progress)
        # A shard has a limit on its size, and a hook's file has none.
        hook_files = reader.manifest.attachments or ()
        large = {file.name for file in hook_files if file.size > FILE_BYTES}
        self._copy_whole([f for f in files if f.name not in large], target, count)
        for file in (file for file in files if file.name in large):
            self._copy_in_parts(file, target, count)
        for inner in sorted({file.name.rpartition("/")[0] for file in files} - {""}):
            target.sync_folder(f"{folder}/{inner}")

        def copy_index(rank: int) -> None:
            with reader.naming_damage():
                data = rereading(lambda: self._index_bytes(rank))
            name = reader.manifest.indexes[rank].name
            target.write(f"{folder}/{name}", memoryview(data))

        in_parallel(copy_index, range(reader.manifest.world_size), target.concurrency)
        return _sealed(fields | place_of(target.attempt))

    def _manifest_fields(self) -> dict[str, Any]:
        """Return them as they are stored, so that each version reads what it did."""
        reader = self._reader
        data = reader.storage.read(reader.folder.file(MANIFEST), MAX_JSON_BYTES)
        if decode_manifest(data).folder != reader.manifest.folder:
            raise gone(reader.storage, reader.folder)
        return msgspec.json.decode(data, type=dict[str, Raw])

    def _index_bytes(self, rank: int) -> bytes:
        reader, file = self._reader, self._reader.manifest.indexes[rank]
        data = reader.storage.read(reader.folder.file(file.name), file.size)
        decode_index(data, reader.manifest, rank)
        return data

    def _copy_whole(
        self, files: list[StoredFile], target: SaveStorage, count: ByteCount
    ) -> None:
        reader, largest = self._reader, max((file.size for file in files), default=1)
        idle: SimpleQueue[memoryview] = SimpleQueue()

        def copy(file: StoredFile) -> None:
            try:
                memory = idle.get_nowait()
            except Empty:
                memory = pool.allocate(largest).bytes
            with reader.naming_damage():
                in_parallel(
                    lambda ends: reader.read_blocks(
                        file, ends[0], memory[slice(*ends)]
                    ),
                    requests(reader, 0, file.size),
                    reader.storage.read_concurrency,
                )
            target.write(f"{target.attempt.folder}/{file.name}", memory[: file.size])
            if not (reader.storage.abandoned or target.abandoned):
                idle.put(memory)
            count.add(file.size)

        room = max(round(_MEMORY_BYTES / max(largest, 1)), 1)
        in_parallel(
            copy, files, min(room, reader.storage.concurrency, target.concurrency)
        )

    def _copy_in_parts(
        self, file: StoredFile, target: SaveStorage, count: ByteCount
    ) -> None:
        reader = self._reader
        place = target.location / target.attempt.folder / file.name
        assert place.parent
        with open_drafts(target.at(place.parent)) as drafts:
            with drafts.create(place.name) as out:
                for start, stop in requests(reader, 0, file.size):
                    data = pool.allocate(stop - start).bytes[: stop - start]
                    with reader.naming_damage():
                        reader.read_blocks(file, start, data)
                    count.add(out.write(data))
            drafts.publish()


def _contents(manifest: Manifest) -> tuple[object, ...]:
    """Return what every copy keeps. The indexes' hashes stand for all the shards."""
    metadata = bytes(manifest.metadata)
    return manifest.step, metadata, manifest.indexes, manifest.attachments


def _sealed(fields: dict[str, Any]) -> bytes:
    """Encode a manifest's fields, of which the first is the hash of the others."""
    seal, *others = fields
    body = msgspec.json.encode({key: fields[key] for key in others})[1:]
    return msgspec.json.encode(fields | {seal: hashes.digest(body)})
