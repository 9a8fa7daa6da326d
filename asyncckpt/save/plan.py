"""Which files a rank writes, and which pieces go into each."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from asyncckpt.errors import HostMemoryError
from asyncckpt.format import shards
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.manifest import COMPOSITES, PACKING, Stored
from asyncckpt.format.pieces import EXACT_KINDS, Piece, State, TensorInfo
from asyncckpt.format.regions import Region, Shape
from asyncckpt.format.rules import Group
from asyncckpt.log import size_text
from asyncckpt.save.shares import Shares, divide
from asyncckpt.staging.buffers import Buffer, pool
from asyncckpt.staging.copies import CopyBatches, traits_of
from asyncckpt.staging.plan import BufferPlan, Form
from asyncckpt.staging.stager import Stager

_SMALL_BYTES = 64 << 10
_KINDS = 4  # of files
# A rank's acknowledgement lists its files, and the c10d store takes 8 MiB at once.
_MOST_FILES = 100_000


@dataclass(kw_only=True)
class SavePlan(BufferPlan):
    """One rank's files. They depend only on the set of tensors, so it is reused."""

    shares: Shares
    tensor_bytes: int = 0
    requires: set[str] = field(default_factory=set)  # of a reader

    @cached_property
    def pieces(self) -> dict[str, list[Stored]]:
        """Where each tensor lies. Only the writer asks, so this is not in the stall."""
        found: dict[str, list[Stored]] = {}
        for number, (shard, _) in enumerate(self.files):
            for tensor, region, at in shard.parts:
                found.setdefault(tensor.name, []).append(Stored(number, at, region))
        return found

    @cached_property
    def file_bytes(self) -> int:
        return sum(shard.size for shard, _ in self.files)

    def region_of(self, name: str) -> Region | None:
        """Return the part of a tensor that this rank writes, if any."""
        if not (pieces := self.pieces.get(name)):
            return None
        return pieces[0].region.between(pieces[0].region.start, pieces[-1].region.stop)

    def bytes_of(
        self, tensor: TensorInfo, stager: Stager, most: int = sys.maxsize
    ) -> Iterator[memoryview]:
        """Yield that part, or its first bytes. Each is valid until the next."""
        for piece in self.pieces.get(tensor.name, ()):
            if nbytes := min(piece.region.numel * ITEMSIZE[tensor.dtype], most):
                yield from stager.read(piece.file, piece.at, piece.at + nbytes)
            most -= nbytes


def make_plan(
    pieces: Sequence[Piece], forms: Sequence[Form], groups: Sequence[Group], rank: int
) -> SavePlan:
    shares = divide(pieces, groups, rank)
    return _plan_of(shares, forms, _files(shares, _file_kind, shards.FILE_BYTES))


def make_window_plan(
    shares: Shares, forms: Sequence[Form], slot_bytes: int, on_gpu: Sequence[bool]
) -> SavePlan:
    """Plan files that fit a slot. What cannot wait for a fence is kept apart."""

    def kinds(piece: Piece) -> int:
        is_dense = forms[piece.source][1] is None or on_gpu[piece.source]
        return _file_kind(piece) + _KINDS * (piece.fenced and is_dense)

    plan = _plan_of(shares, forms, _files(shares, kinds, slot_bytes, with_header=True))
    # Only a name of many KiB makes a file larger than was asked.
    plan.slot_bytes = max(
        slot_bytes, *(shards.page_ceiling(s.size) for s, _ in plan.files)
    )
    return plan


def _plan_of(
    shares: Shares, forms: Sequence[Form], files: Iterable[shards.Shard]
) -> SavePlan:
    plan = SavePlan(shares=shares)
    by_name = {piece.tensor.name: piece for piece, _ in shares.parts}
    for shard in files:
        plan.add_file(shard, by_name, forms)
        plan.tensor_bytes += shard.size - len(shard.header)
    if any(piece.region.packing for piece in by_name.values()):
        plan.requires.add(PACKING)
    if any(piece.tensor.inner for piece in by_name.values()):
        plan.requires.add(COMPOSITES)
    return plan


def _files(
    shares: Shares,
    kind_of: Callable[[Piece], int],
    file_bytes: int,
    *,
    with_header: bool = False,
) -> Iterator[shards.Shard]:
    kinds = defaultdict(list)
    # In the order of memory, so that the parts of a flat buffer become one copy.
    for piece, share in sorted(shares.parts, key=lambda p: (p[0].source, p[0].at)):
        kinds[kind_of(piece)].append((piece.tensor, share))
    for kind in sorted(kinds):
        yield from shards.pack(kinds[kind], file_bytes, with_header=with_header)


def _file_kind(piece: Piece) -> int:
    """Group pieces into files: trained, frozen, other large, and other small ones.

    Frozen files can be copied by the store, and small ones are read by every rank.
    """
    if piece.tensor.kind in EXACT_KINDS:
        return 1 if piece.frozen else 0
    return 2 if piece.tensor.nbytes > _SMALL_BYTES else 3


class _Key(NamedTuple):
    """All that a plan depends on. It refers to no live tensor."""

    rank: int
    groups: list[Group]
    pieces: list[Piece]
    sources: list[tuple[Shape, Shape | None, torch.device]]  # a `Form`, and the device

    @classmethod
    def of(cls, state: State, rank: int) -> _Key:
        sources: list[tuple[Shape, Shape | None, torch.device]] = [
            (s.shape, None if s.is_contiguous() else s.stride(), s.device)
            for s in state.sources
        ]
        return cls(rank, state.groups, state.pieces, sources)

    def forms(self) -> list[Form]:
        return [source[:2] for source in self.sources]


class Planner:
    """Keeps the last plans until the set of tensors changes."""

    def __init__(self) -> None:
        self._last: tuple[_Key, SavePlan] | None = None
        self._for_window: tuple[SavePlan, int, SavePlan] | None = None

    def plan(self, state: State, rank: int) -> SavePlan:
        """Return the plan for a buffer that holds the whole share."""
        pool.stop_warming()  # whose thread may be planning
        return self._plan(_Key.of(state, rank))

    def ahead(self, expected: State, rank: int) -> Callable[[Buffer], None]:
        """Return work for the thread that warms a buffer: to plan for ``expected``.

        A save that finds other tensors makes its own plan, as after any change.
        """
        key, traits = _Key.of(expected, rank), traits_of(expected.sources)

        def prepare(buffer: Buffer) -> None:
            with suppress(Exception):  # The save will meet it again, and explain it.
                plan = self._plan(key)
                if plan.batches is None and plan.buffer_bytes <= buffer.nbytes:
                    plan.batches = batches = CopyBatches(plan, traits)
                    batches.targets(buffer)

        return prepare

    def for_window(self, slot_bytes: int, window: int) -> SavePlan:
        """Return the last plan's tensors in files that pass through a window."""
        assert self._last
        (key, whole), known = self._last, self._for_window
        if known is None or known[0] is not whole or known[1] != slot_bytes:
            if whole.buffer_bytes > slot_bytes * _MOST_FILES:
                raise _too_small(whole, window)
            on_gpu = [device.type == "cuda" for _, _, device in key.sources]
            plan = make_window_plan(whole.shares, key.forms(), slot_bytes, on_gpu)
            known = self._for_window = whole, slot_bytes, plan
        if (known[2].slot_bytes or 0) > window:
            raise _too_small(whole, window)
        return known[2]

    def _plan(self, key: _Key) -> SavePlan:
        if self._last is None or self._last[0] != key:
            self._last = key, make_plan(key.pieces, key.forms(), key.groups, key.rank)
        return self._last[1]


def _too_small(whole: SavePlan, window: int) -> HostMemoryError:
    return HostMemoryError(
        f"A window of {size_text(window)} is too small for this rank's share of "
        f"{size_text(whole.buffer_bytes)}, so nothing was saved. Raise host_memory, or "
        "the job's memory limit, to allow at least a thousandth of the share."
    )
