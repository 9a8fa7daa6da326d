"""Where a rank's files lie in its host buffer, and the copies that fill them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

from msgspec import Struct
from msgspec.structs import replace

from asyncckpt.format import shards
from asyncckpt.format.dtypes import ITEMSIZE, carrier
from asyncckpt.format.pieces import Piece
from asyncckpt.format.regions import Region, Shape, overlap

# A source's shape, and its strides unless it is contiguous.
Form = tuple[Shape, Shape | None]


class BufferCopy(Struct, frozen=True, gc=False):
    """A view of a source that goes to the buffer, densely, from byte ``to`` on."""

    source: int
    size: Shape
    strides: Shape | None  # None: the view is the source itself
    start: int
    to: int
    dtype: str
    fenced: bool

    @property
    def nbytes(self) -> int:
        return prod(self.size) * ITEMSIZE[self.dtype]


@dataclass
class BufferPlan:
    """The files as they would lie in one buffer. A window puts each in a slot."""

    files: list[tuple[shards.Shard, int]] = field(default_factory=list)  # and its start
    copies: list[list[BufferCopy]] = field(default_factory=list)  # by file
    buffer_bytes: int = 0
    slot_bytes: int | None = None  # if it is for a window; no file is larger
    batches: object = None  # `copies.py` keeps them here

    def add_file(
        self, shard: shards.Shard, pieces: Mapping[str, Piece], forms: Sequence[Form]
    ) -> None:
        """Put ``shard`` after the other files. ``pieces`` are by name."""
        base, copies = self.buffer_bytes, list[BufferCopy]()
        for tensor, region, at in shard.parts:
            piece = pieces[tensor.name]
            form = forms[piece.source]
            if copy := _whole_source(piece, form, region, base + at):
                copies.append(copy)
                continue
            for copy in _copies(piece, form, region, base + at):
                _append(copies, copy)
        self.copies.append([_without_view(copy, forms[copy.source]) for copy in copies])
        self.files.append((shard, base))
        self.buffer_bytes += shards.page_ceiling(shard.size)


def _whole_source(
    piece: Piece, form: Form, region: Region, to: int
) -> BufferCopy | None:
    """The common case, made quick: ``region`` is all of a contiguous source."""
    shape, strides = form
    if strides is None and region == piece.region and region.numel == prod(shape):
        dtype = carrier(piece.tensor.dtype)
        return BufferCopy(piece.source, tuple(shape), None, 0, to, dtype, piece.fenced)
    return None


def _copies(piece: Piece, form: Form, region: Region, to: int) -> Iterator[BufferCopy]:
    tensor, strides = piece.tensor, form[1]
    itemsize, dtype = ITEMSIZE[tensor.dtype], carrier(tensor.dtype)
    if strides is None and region == piece.region:
        size = (region.numel,)
        yield BufferCopy(piece.source, size, (1,), piece.at, to, dtype, piece.fenced)
        return
    for move in overlap(tensor.shape, region, piece.region, strides):
        yield BufferCopy(
            piece.source,
            move.size,
            move.live_strides,
            piece.at + move.live_start,
            to + move.stored_start * itemsize,
            dtype,
            piece.fenced,
        )


def _append(copies: list[BufferCopy], copy: BufferCopy) -> None:
    if copies and copy.strides == copies[-1].strides == (1,):
        last = copies[-1]
        (length,) = last.size
        if (
            (copy.source, copy.fenced) == (last.source, last.fenced)
            and copy.start == last.start + length
            and copy.to == last.to + length * ITEMSIZE[last.dtype]
        ):
            copies[-1] = replace(last, size=(length + copy.size[0],))
            return
    copies.append(copy)


def _without_view(copy: BufferCopy, form: Form) -> BufferCopy:
    """Copy a whole source without a view, which costs more than a small copy does."""
    if copy.strides is not None and prod(copy.size) == prod(form[0]):
        return replace(copy, size=tuple(form[0]), strides=None)
    return copy
