"""Another tool's checkpoint as a source: its files, behind a manifest made here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from math import prod

import msgspec
from msgspec import Raw

from asyncckpt.errors import (
    DamagedCheckpointError,
    NewerFormatError,
    UnsupportedStateError,
    UsageError,
)
from asyncckpt.format import hashes, values
from asyncckpt.format.dtypes import ITEMSIZE, WIDEST
from asyncckpt.format.limits import MAX_INT, MAX_RANKS
from asyncckpt.format.manifest import IMPORTED, Index, IndexFile, Manifest, Saved
from asyncckpt.format.names import index_name
from asyncckpt.format.pieces import Component, ReadItem, TensorInfo
from asyncckpt.format.regions import Region, overlap, whole
from asyncckpt.format.shards import PAGE
from asyncckpt.load.plan import ReadCopy, Span, join_copies, live_strides
from asyncckpt.load.sources import archives
from asyncckpt.load.sources.contents import Contents, CutTensor, Part, WholeTensor
from asyncckpt.load.sources.crcs import BLOCK_BYTES, CrcCheck, PartialCrcs
from asyncckpt.load.sources.files import Blob
from asyncckpt.load.sources.imported import ListedContents
from asyncckpt.load.sources.state_dicts import free_name
from asyncckpt.storage import NoSuchFile, ShortRead, Storage
from asyncckpt.storage.catalog import Folder, damaged, gone, rereading
from asyncckpt.threads import in_parallel

_MOST_EXPANDED_BYTES = 256 << 20
# Begins the manifest's `folder`. The rest tells this save from another in its place.
FOREIGN = "another tool's "
_LEAST_DIRECT_BYTES = 128 << 10


class ForeignSource:
    """``folder`` names the checkpoint's own folder or file."""

    def __init__(self, storage: Storage, folder: Folder, contents: Contents) -> None:
        self.storage, self.folder, self._rng = storage, folder, contents.rng
        self._crcs = CrcCheck()
        self.index = cache(self._index)
        self.place = storage.location / folder.name
        name, ranks = self.place.name, contents.world_size
        with _over_limits():
            listed = ListedContents(contents, self._number)
            metadata = values.encode_metadata(listed.metadata)
            step = listed.step(name)
            self._imported = listed.imported()
        if not (0 < ranks <= MAX_RANKS and 0 <= step <= MAX_INT):
            raise DamagedCheckpointError("its step or its number of ranks is invalid")
        listing = listed.listing
        self._refs, self._values = listing.refs, listing.values
        self._rng_name = free_name("rng", set(listing.components))
        if self._rng:
            listing.components[self._rng_name] = Component("rng")
        tensors = listing.tensors
        stored = [t for t in listing.names if isinstance(t, WholeTensor)]
        _check_expansion(stored)
        crcs = [tensor.blob.crc for tensor in stored]
        seen = msgspec.json.encode([step, ranks, tensors, self._imported, crcs])
        self.manifest = Manifest(
            requires=[IMPORTED],
            folder=FOREIGN + hashes.digest(seen),
            step=step,
            serial=0,
            lineage="0" * 8,
            time=0,
            strategy=contents.tool,
            nbytes=sum(tensor.nbytes for tensor in tensors),
            block_bytes=BLOCK_BYTES,
            metadata=Raw(metadata),
            components=listing.components,
            indexes=[IndexFile(index_name(rank), 0, "") for rank in range(ranks)],
            groups=[tuple(range(ranks))],
            tensors=tensors,
        )
        self.saved = Saved(self.manifest, self.index)
        common = Index([], {}, [], self._values, imported=self._imported)
        self.without_rng = Saved(self.manifest, lambda rank: common)

    def naming_damage(self) -> AbstractContextManager[None]:
        return naming_damage(self.storage, self.folder)

    def _number(self, value: object) -> object:
        """Return a tensor without dimensions as a number, and the rest as it is."""
        if isinstance(value, CutTensor) and not value.shape:
            value = next((part.locate() for part in value.parts(whole(()))), None)
        return archives.scalar(self.storage, value)

    def _index(self, rank: int) -> Index:
        found = dict(self._values)
        if self._rng:
            packed = {"value": values.encode(self._rng(rank), "rng")}
            found[self._rng_name] = Raw(msgspec.json.encode(packed))
        if rank:
            return Index([], {}, [], found)
        return Index([], {}, [], found, imported=self._imported)

    def fetch_indexes(self, ranks: Iterable[int]) -> None:
        in_parallel(self.index, set(ranks), self.storage.concurrency)

    def plan(self, items: Sequence[ReadItem]) -> list[Span]:
        wanted = [
            (item, self._parts(item.tensor, item.region))
            for item in items
            if item.region.numel
        ]
        needed = (part.archive for _, parts in wanted for part in parts)
        archives.open_all(dict.fromkeys(filter(None, needed)))
        by_blob = defaultdict(list)
        for item, parts in wanted:
            copies = [found for part in parts for found in _copies(item, part)]
            # Parts cannot overlap, so the count proves that every element is filled.
            if sum(prod(copy.move.size) for _, copy in copies) != item.region.numel:
                raise DamagedCheckpointError(f"it lacks a part of {item.tensor.name}")
            for blob, copy in copies:
                by_blob[blob].append(copy)
        return [
            _for_direct_reads(span, blob)
            for blob in sorted(by_blob, key=lambda blob: (blob.file, blob.at))
            for span in join_copies(
                blob, by_blob[blob], PAGE if blob.crc is None else BLOCK_BYTES
            )
        ]

    def are_equal(self, one: TensorInfo, other: TensorInfo, region: Region) -> bool:
        def checksums(tensor: TensorInfo) -> list[tuple[Region, WholeTensor]]:
            parts = self._parts(tensor, region)
            archives.open_all(filter(None, (part.archive for part in parts)))
            found = ((part.region, part.locate()) for part in parts)
            return [
                (r, replace(t, blob=Blob("", 0, t.blob.size, t.blob.crc)))
                for r, t in found
            ]

        ours = checksums(one)
        has_crcs = all(stored.blob.crc is not None for _, stored in ours)
        return has_crcs and one.shape == other.shape and ours == checksums(other)

    def _parts(self, tensor: TensorInfo, region: Region) -> list[Part]:
        stored = self._refs[tensor.name]
        assert isinstance(stored, WholeTensor | CutTensor)
        return [part for part in stored.parts(region) if part.region.numel]

    def read_blocks(self, file: Blob, start: int, out: memoryview) -> None:
        self.read_several([(file, start, out)])

    def read_several(self, reads: Sequence[tuple[Blob, int, memoryview]]) -> None:
        def read() -> None:
            self.storage.read_ranges(
                [(b.file, b.at + at, out) for b, at, out in unread]
            )
            for each in unread:
                self._crcs.see(*each)

        unread = [each for each in reads if each[0].data is None]
        rereading(read)
        for blob, start, out in reads:
            if blob.data is not None:
                out[:] = blob.data[start : start + len(out)]

    def partial_crcs(self) -> PartialCrcs:
        return self._crcs.partial()


@contextmanager
def naming_damage(storage: Storage, folder: Folder) -> Iterator[None]:
    """Say which checkpoint an error is about."""
    try:
        yield
    except NoSuchFile:  # Only files that were listed are opened.
        raise gone(storage, folder, is_ours=False) from None
    except (ShortRead, DamagedCheckpointError) as error:
        raise damaged(storage, folder, error) from None
    except (NewerFormatError, UnsupportedStateError) as error:
        place = f"{storage.location / folder.name}: "
        raise type(error)(place + str(error).removeprefix(place)) from None


def _check_expansion(tensors: Iterable[WholeTensor]) -> None:
    """With a stride of 0, a few bytes can stand for any number."""
    sizes = (prod(t.shape) * ITEMSIZE[t.dtype] - t.blob.size for t in tensors)
    if sum(max(size, 0) for size in sizes) > _MOST_EXPANDED_BYTES:
        raise DamagedCheckpointError(
            f"its expanded tensors take over {_MOST_EXPANDED_BYTES >> 20} MiB"
        )


@contextmanager
def _over_limits() -> Iterator[None]:
    """Report as damage what a save would be refused for."""
    try:
        yield
    except (UnsupportedStateError, UsageError) as error:
        raise DamagedCheckpointError(str(error)) from None


def _for_direct_reads(span: Span, blob: Blob) -> Span:
    """Let a large span bypass the page cache, unless that would misalign a cast."""
    lead = (blob.at + span.start) % PAGE
    if span.stop - span.start >= _LEAST_DIRECT_BYTES and (
        not lead % WIDEST or all(copy.is_plain for copy in span.copies)
    ):
        span.lead = lead
    return span


def _copies(item: ReadItem, part: Part) -> Iterator[tuple[Blob, ReadCopy]]:
    tensor, region, stored = item.tensor, part.region, part.locate()
    is_box = stored.shape == region.size and region.numel == prod(region.size)
    is_flat = stored.shape == (region.numel,) and stored.strides is None
    if not (
        stored.dtype == tensor.dtype
        and region.lies_in(tensor.shape)
        and (is_box or is_flat)
    ):
        raise DamagedCheckpointError(
            f"{stored.blob.file} holds {stored.dtype} {list(stored.shape)} where a "
            f"part of {tensor.name} should be"
        )
    itemsize = ITEMSIZE[tensor.dtype]
    for move in overlap(
        tensor.shape, region, item.region, live_strides(item), stored.strides
    ):
        start = (stored.offset + move.stored_start) * itemsize
        stop = (stored.offset + move.stored_stop) * itemsize
        yield stored.blob, ReadCopy(item, move, start, stop)
