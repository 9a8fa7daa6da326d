"""Plans which ranges of which files a rank reads, and cuts them to fit a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from asyncckpt.errors import DamagedCheckpointError, MismatchError
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.manifest import Manifest, Saved, ShardFile, Stored, stored_pieces
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import Move, Region, Shape, overlap
from asyncckpt.format.rules import share_of, writers_of
from asyncckpt.format.shards import page_ceiling
from asyncckpt.load.sources.files import Blob
from asyncckpt.staging import host_memory


class ReadCopy(Struct, frozen=True):
    """A copy into a read item, out of bytes ``start`` to ``stop`` of a file."""

    item: ReadItem
    move: Move
    start: int
    stop: int

    @property
    def is_plain(self) -> bool:
        """Whether it moves one run of bytes unchanged, which need not be aligned."""
        move, item = self.move, self.item
        is_flat = move.stored_strides == move.live_strides == (1,)
        live = str(item.data.dtype) if hasattr(item.data, "dtype") else None
        return is_flat and live in (None, f"torch.{item.tensor.dtype}")


@dataclass
class Span:
    """Whole blocks of one file or zip member, and the copies that they serve."""

    file: ShardFile | Blob
    start: int
    stop: int
    copies: list[ReadCopy]
    lead: int = 0  # Direct I/O needs it as far into a page of memory as of its file.


def holders(
    manifest: Manifest, tensor: TensorInfo, region: Region
) -> list[tuple[int, int]]:
    """Return the ranks that may hold part of ``region``, with their positions."""
    if not region.numel:
        return []
    if tensor.rule is None:
        return [(tensor.home, 0)]
    group = manifest.groups[tensor.rule.group]
    positions = writers_of(tensor.rule, tensor.shape, len(group), region)
    return [(group[at], at) for at in positions]


def pieces_of(
    saved: Saved, tensor: TensorInfo, rank: int, position: int
) -> list[Stored]:
    """What ``rank`` stored of ``tensor``, which must be just what the rule gave it."""
    pieces = stored_pieces(saved.index(rank), tensor)
    if tensor.rule:
        members = len(saved.holders(tensor))
        share = share_of(tensor.rule, tensor.shape, position, members)
        held = pieces and pieces[0].region.between(
            pieces[0].region.start, pieces[-1].region.stop
        )
        if held != share and (held or share.numel):
            raise DamagedCheckpointError(
                f"rank {rank} did not store its part of {tensor.name}"
            )
    return pieces


def plan_spans(
    saved: Saved, items: Sequence[ReadItem], held_by: Sequence[list[tuple[int, int]]]
) -> list[Span]:
    by_file = defaultdict(list)
    for item, ranks in zip(items, held_by, strict=True):
        tensor, covered = item.tensor, 0
        itemsize, strides = ITEMSIZE[tensor.dtype], live_strides(item)
        for rank, position in ranks:
            for piece in pieces_of(saved, tensor, rank, position):
                for move in overlap(tensor.shape, piece.region, item.region, strides):
                    start = piece.at + move.stored_start * itemsize
                    stop = piece.at + move.stored_stop * itemsize
                    by_file[rank, piece.file].append(ReadCopy(item, move, start, stop))
                    covered += prod(move.size)
        # Pieces cannot overlap, so the count proves that every element is filled.
        if covered != item.region.numel:
            raise MismatchError(
                f"Rank {tensor.home} stored only its own part of {tensor.name}, and "
                "another is asked for. It loads only in the layout that saved it "
                f"({saved.manifest.strategy} on {saved.manifest.world_size} ranks)."
            )
    return [
        span
        for (rank, number), copies in sorted(by_file.items())
        for span in join_copies(
            saved.index(rank).files[number], copies, saved.manifest.block_bytes
        )
    ]


def live_strides(item: ReadItem) -> Shape | None:
    return None if item.data.is_contiguous() else tuple(item.data.stride())


def join_copies(
    file: ShardFile | Blob, copies: list[ReadCopy], block: int
) -> Iterator[Span]:
    """Yield the runs of whole blocks that hold the copies' bytes."""
    span = None
    for copy in sorted(copies, key=lambda copy: copy.start):
        if span is None or copy.stop > span.stop:
            start = copy.start // block * block
            if span is None or start > span.stop:
                if span:
                    yield span
                span = Span(file, start, start, [])
            span.stop = min(-(-copy.stop // block) * block, file.size)
        span.copies.append(copy)
    if span:
        yield span


def fit_window(
    spans: Sequence[Span], usual: int, block_bytes: int, unfilled: int = 0
) -> tuple[list[Span], int]:
    """Return spans and the size of a buffer that holds any one of them.

    Where the ``usual`` size is not free, the buffer shrinks, down to two hash blocks.
    ``unfilled`` bytes of new tensors are mapped already, and will be filled too.
    """
    least = 2 * block_bytes
    if usual <= least or usual <= (spare := host_memory.spare(unfilled)):
        return list(spans), usual
    window = max(spare // 2 // block_bytes * block_bytes, least)
    return cut_spans(spans, window, block_bytes), window


def cut_spans(spans: Sequence[Span], window: int, block_bytes: int) -> list[Span]:
    """Return spans that each fit ``window``, a whole number of blocks from two on."""
    return [
        part
        for span in spans
        for part in (
            [span]
            if buffer_bytes([span]) <= window
            else _cut(span, window, block_bytes)
        )
    ]


def _cut(span: Span, window: int, block: int) -> Iterator[Span]:
    """Yield spans of at most ``window`` bytes that serve the same copies."""
    # A copy may start anywhere in its first block, so it must be one block shorter.
    copies = [part for copy in span.copies for part in _halve(copy, window - block)]
    part = None
    for copy in sorted(copies, key=lambda copy: copy.start):
        stop = min(-(-copy.stop // block) * block, span.stop)
        if part and stop - part.start > window:
            yield part
            part = None
        part = part or Span(span.file, copy.start // block * block, stop, [])
        part.stop = max(part.stop, stop)
        part.copies.append(copy)
    if part:
        yield part


def _halve(copy: ReadCopy, most: int) -> Iterator[ReadCopy]:
    """Halve a copy along its outermost stored dimension until each part is short."""
    if copy.stop - copy.start <= most:
        yield copy
        return
    move, itemsize = copy.move, ITEMSIZE[copy.item.tensor.dtype]
    dims = (dim for dim, length in enumerate(move.size) if length > 1)
    dim = max(dims, key=move.stored_strides.__getitem__)
    half = move.size[dim] // 2
    origin = copy.start - move.stored_start * itemsize
    for part in _slice(move, dim, 0, half), _slice(move, dim, half, move.size[dim]):
        start = origin + part.stored_start * itemsize
        stop = origin + part.stored_stop * itemsize
        yield from _halve(ReadCopy(copy.item, part, start, stop), most)


def _slice(move: Move, dim: int, start: int, stop: int) -> Move:
    return replace(
        move,
        size=(*move.size[:dim], stop - start, *move.size[dim + 1 :]),
        stored_start=move.stored_start + start * move.stored_strides[dim],
        live_start=move.live_start + start * move.live_strides[dim],
    )


def buffer_bytes(spans: Sequence[Span]) -> int:
    return sum(page_ceiling(span.lead + span.stop - span.start) for span in spans)


def batches(spans: Sequence[Span], nbytes: int) -> Iterator[list[Span]]:
    """Yield as many spans at a time as fit in a buffer of ``nbytes``."""
    batch: list[Span] = []
    room = nbytes
    for span in spans:
        size = buffer_bytes([span])
        if size > room:
            yield batch
            batch, room = [], nbytes
        batch.append(span)
        room -= size
    yield batch


def in_buffer(spans: Sequence[Span]) -> Iterator[tuple[Span, int]]:
    """Yield each span with what to add to a file offset to get a buffer offset."""
    at = 0
    for span in spans:
        yield span, at + span.lead - span.start
        at += buffer_bytes([span])
