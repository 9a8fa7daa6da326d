"""Which files a rank writes, and which pieces go into each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from asyncckpt.format import shards
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.manifest import COMPOSITES, PACKING, Stored
from asyncckpt.format.pieces import EXACT_KINDS, Piece, State, TensorInfo
from asyncckpt.format.regions import Region
from asyncckpt.format.rules import Group
from asyncckpt.save.shares import Shares, divide
from asyncckpt.staging.plan import (
    BufferPlan,
    Form,
)

_SMALL_BYTES = 64 << 10


@dataclass(kw_only=True)
class SavePlan(BufferPlan):
    """One rank's files. They depend only on the set of tensors, so it is reused."""

    shares: Shares
    pieces: dict[str, list[Stored]] = field(default_factory=dict)
    tensor_bytes: int = 0
    requires: set[str] = field(default_factory=set)  # of a reader

    def region_of(self, name: str) -> Region | None:
        """Return the part of a tensor that this rank writes, if any."""
        if not (pieces := self.pieces.get(name)):
            return None
        return pieces[0].region.between(pieces[0].region.start, pieces[-1].region.stop)

    def bytes_of(self, tensor: TensorInfo, buffer: memoryview) -> list[memoryview]:
        """Return that part as it lies in the filled ``buffer``."""
        found = []
        for piece in self.pieces.get(tensor.name, ()):
            start = self.files[piece.file][1] + piece.at
            found.append(
                buffer[start : start + piece.region.numel * ITEMSIZE[tensor.dtype]]
            )
        return found


def make_plan(
    pieces: Sequence[Piece], forms: Sequence[Form], groups: Sequence[Group], rank: int
) -> SavePlan:
    plan = SavePlan(shares=divide(pieces, groups, rank))
    by_name = {piece.tensor.name: piece for piece, _ in plan.shares.parts}
    for number, shard in enumerate(_files(plan.shares)):
        plan.add_file(shard, by_name, forms)
        plan.tensor_bytes += shard.size - len(shard.header)
        for tensor, region, at in shard.parts:
            plan.pieces.setdefault(tensor.name, []).append(Stored(number, at, region))
    if any(piece.region.packing for piece in pieces):
        plan.requires.add(PACKING)
    if any(piece.tensor.inner for piece in pieces):
        plan.requires.add(COMPOSITES)
    plan.finish(forms)
    return plan


def _files(shares: Shares) -> Iterator[shards.Shard]:
    kinds = defaultdict(list)
    # In the order of memory, so that the parts of a flat buffer become one copy.
    for piece, share in sorted(shares.parts, key=lambda p: (p[0].source, p[0].at)):
        kinds[_file_kind(piece)].append((piece.tensor, share))
    for kind in sorted(kinds):
        yield from shards.pack(kinds[kind], shards.FILE_BYTES)


def _file_kind(piece: Piece) -> int:
    """Group pieces into files: trained, frozen, other large, and other small ones.

    Frozen files can be copied by the store, and small ones are read by every rank.
    """
    if piece.tensor.kind in EXACT_KINDS:
        return 1 if piece.frozen else 0
    return 2 if piece.tensor.nbytes > _SMALL_BYTES else 3


class Planner:
    """Keeps the last plan until the set of tensors changes."""

    def __init__(self) -> None:
        self._key: object = None
        self._plan: SavePlan | None = None

    def plan(self, state: State, rank: int) -> SavePlan:
        forms = [
            (s.shape, None if s.is_contiguous() else s.stride()) for s in state.sources
        ]
        key = rank, state.groups, forms, state.pieces, [s.device for s in state.sources]
        if self._plan is None or key != self._key:
            self._plan, self._key = (
                make_plan(state.pieces, forms, state.groups, rank),
                key,
            )
        return self._plan
