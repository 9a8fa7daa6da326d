"""Lets the store copy a shard that is unchanged since the previous save."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from asyncckpt.errors import CheckpointError
from asyncckpt.format import hashes
from asyncckpt.format.limits import MAX_JSON_BYTES, excess
from asyncckpt.format.manifest import ShardFile, shards_in
from asyncckpt.format.names import index_name, is_rank_file
from asyncckpt.log import logger
from asyncckpt.storage import Content, Storage

_SMALLEST_BYTES = 1 << 20  # below it, writing costs no more than copying
_MOST_MISSES = 3  # failed copies in one save, before it stops trying
_LONGEST_REST = 32


@dataclass
class PreviousShards:
    """The shards that this rank last wrote or loaded.

    All of it is only a hint, since each copy is checked against the buffer.
    """

    folder: str = ""
    files: list[ShardFile] | None = None  # None until the folder's index is read
    checksums: dict[tuple[str, ...], dict[str, str]] = field(default_factory=dict)
    failures: int = 0  # saves in a row in which no copy worked
    rest: int = 0  # saves still to go before the next try


class ShardReuse:
    """Finds the previous save's copy of a shard, for one save. It is thread-safe."""

    def __init__(self, storage: Storage, rank: int, earlier: PreviousShards) -> None:
        self._storage, self._rank = storage, rank
        self._earlier = earlier
        self._copied: list[int] = []  # the bytes of each try, or 0 if it failed
        self._by_start: dict[str, ShardFile] = {}
        if storage.copies and earlier.folder and not earlier.rest:
            files = self._read_index() if earlier.files is None else earlier.files
            self._by_start = {
                file.hashes[0]: file
                for file in files
                if file.size >= _SMALLEST_BYTES and file.hashes
                if is_rank_file(file.name)
            }

    @property
    def copied_bytes(self) -> int:
        return sum(self._copied)

    def remember(self, folder: str, files: list[ShardFile]) -> None:
        """Make the new files the next save's sources. Retention deletes the old."""
        earlier = self._earlier
        earlier.folder, earlier.files = folder, files
        kept = earlier.checksums.keys() & {tuple(file.hashes) for file in files}
        earlier.checksums = {key: earlier.checksums[key] for key in kept}
        if any(self._copied):
            earlier.failures = 0
        elif self._copied:
            earlier.rest = min(2**earlier.failures - 1, _LONGEST_REST)
            earlier.failures += 1
            if earlier.failures == 2 and self._rank == 0:
                logger.warning(
                    "%s made no copy that could be checked, so unchanged tensors are "
                    "written again. The DEBUG log gives the reason.",
                    self._storage.location,
                )
        elif earlier.rest:
            earlier.rest -= 1

    def candidate(self, data: memoryview) -> ShardFile | None:
        """Return an earlier shard that begins with the same block as ``data``."""
        hopeless = len(self._copied) >= _MOST_MISSES and not any(self._copied)
        if hopeless or not (self._by_start and self._storage.copies):
            return None
        return self._by_start.get(hashes.digest(data[: hashes.BLOCK_BYTES]))

    def copy_or_write(
        self, previous: ShardFile, name_for: Callable[[int], str], data: memoryview
    ) -> str:
        checksums = self._earlier.checksums.setdefault(tuple(previous.hashes), {})
        name, copied = self._storage.copy_or_write(
            f"{self._earlier.folder}/{previous.name}",
            name_for,
            Content(data, checksums),
        )
        self._copied.append(len(data) if copied else 0)
        return name

    def _read_index(self) -> list[ShardFile]:
        name = f"{self._earlier.folder}/{index_name(self._rank)}"
        with suppress(CheckpointError):
            data = self._storage.read(name, MAX_JSON_BYTES)
            if not excess(data):
                return shards_in(data)
        return []
