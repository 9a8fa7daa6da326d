"""What a load, an export or a comparison needs of a checkpoint, whoever wrote it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from asyncckpt.format.manifest import Index, Manifest, Saved
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import Region
from asyncckpt.load.plan import Span
from asyncckpt.load.sources.crcs import PartialCrcs
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import Folder

REQUEST_BYTES = 32 << 20


class CheckpointSource(Protocol):
    """One checkpoint, readable from any thread. Use it inside ``naming_damage``."""

    storage: Storage
    folder: Folder
    place: Location  # the whole path of its folder or file
    manifest: Manifest
    saved: Saved
    without_rng: Saved  # may lack the RNG state, whose decoding can need torch

    def naming_damage(self) -> AbstractContextManager[None]:
        """Report a missing, short or changed file as damage to this checkpoint."""

    def index(self, rank: int) -> Index:
        """Return a saved rank's Python values, and what it stored apart."""

    def fetch_indexes(self, ranks: Iterable[int]) -> None: ...

    def plan(self, items: Sequence[ReadItem]) -> list[Span]:
        """Return the ranges of whole blocks that fill ``items``."""

    def read_blocks(self, file: Any, start: int, out: memoryview) -> None:
        """Read and check blocks of a span's ``file``."""

    def read_several(self, reads: Sequence[tuple[Any, int, memoryview]]) -> None:
        """`read_blocks` for each, at less cost where they are small."""

    def are_equal(self, one: TensorInfo, other: TensorInfo, region: Region) -> bool:
        """Whether their checksums show, with no read, that both hold the same there."""

    def partial_crcs(self) -> PartialCrcs:
        """Return what was read so far, but can be checked only with other ranks'."""


def requests(
    source: CheckpointSource, start: int, stop: int
) -> Iterator[tuple[int, int]]:
    """Cut a range of whole blocks into ranges that are read side by side."""
    block = source.manifest.block_bytes
    size = max(REQUEST_BYTES // block, 1) * block
    return ((at, min(at + size, stop)) for at in range(start, stop, size))
