"""Which part of each tensor this rank writes, and how it proves that to rank 0."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import msgspec
from msgspec.structs import replace

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import hashes
from asyncckpt.format.dtypes import ITEMSIZE, WIDEST
from asyncckpt.format.pieces import Piece, TensorInfo, with_group
from asyncckpt.format.regions import Region, Shape
from asyncckpt.format.rules import Group, Rule
from asyncckpt.format.shards import replica_writers

MODULUS = 1 << 63


@dataclass(frozen=True)
class Shares:
    parts: list[tuple[Piece, Region]]  # what to write of each piece, which may be empty
    listed: list[TensorInfo]  # what the manifest lists, if this is rank 0
    own: list[TensorInfo]
    announced: list[TensorInfo]
    # Of the rules over all ranks. If all have the same, their shares cover the tensors.
    rules_digest: str
    coverage: int  # of the scattered tensors: see `weigh`


def divide(pieces: Sequence[Piece], groups: Sequence[Group], rank: int) -> Shares:
    size = len(groups[0])
    _check_names(pieces)
    positions = [group.index(rank) for group in groups]
    parts = [
        (piece, _share(piece, groups, positions)) for piece in _spread(pieces, size)
    ]
    listed = [piece.tensor for piece, _ in parts if not piece.scattered]
    whole = [number for number, group in enumerate(groups) if len(group) == size]
    common = (
        [groups[number] for number in whole],
        [
            with_group(tensor, whole.index(tensor.rule.group))
            for tensor in listed
            if tensor.rule and tensor.rule.group in whole
        ],
    )
    return Shares(
        parts,
        listed,
        [piece.tensor for piece, _ in parts if piece.tensor.rule is None],
        [
            piece.tensor if piece.tensor.rule else replace(piece.tensor, home=rank)
            for piece, _ in parts
            if piece.announces
        ],
        hashes.digest(msgspec.json.encode(common)),
        weigh((piece.tensor, share.numel) for piece, share in parts if piece.scattered),
    )


def weigh(counts: Iterable[tuple[TensorInfo, int]]) -> int:
    """A checksum of how many elements of which tensors were written.

    It is linear, so rank 0 checks coverage with one number from each rank: they add up
    to that of the whole tensors only if all saw the same rules and none is missing.
    """
    total = sum(
        (int(hashes.digest(msgspec.json.encode(with_group(tensor, 0))), 16) | 1) * count
        for tensor, count in counts
        if tensor.rule
    )
    return total % MODULUS


def _spread(pieces: Sequence[Piece], size: int) -> list[Piece]:
    """Lay the tensors that all ranks hold end to end, and give each writer a stretch.

    Cutting each tensor apart instead would give every rank a sliver of every tensor.
    Frozen tensors have their own run, which stays put when optimizer state appears.
    """
    spread = list(pieces)
    for frozen in (False, True) if size > 1 else ():
        offsets, total = {}, 0
        for number, piece in enumerate(pieces):
            rule = piece.tensor.rule
            if (
                rule
                and rule.replicas == size
                and piece.frozen == frozen
                and not piece.scattered
            ):
                offsets[number] = total
                total += -(-piece.tensor.nbytes // WIDEST) * WIDEST
        writers = replica_writers(total, size)
        stretch = max(-(-total // (writers * WIDEST)), 1) * WIDEST
        for number, offset in offsets.items():
            piece = pieces[number]
            itemsize = ITEMSIZE[piece.tensor.dtype]
            rule = Rule(
                0, (), offset // itemsize, stretch // itemsize, 1, piece.region.order
            )
            spread[number] = replace(piece, tensor=replace(piece.tensor, rule=rule))
    return spread


def _share(piece: Piece, groups: Sequence[Group], positions: list[int]) -> Region:
    tensor, held = piece.tensor, piece.region
    if tensor.rule is None or not prod(tensor.shape):
        return held
    size = len(groups[tensor.rule.group])
    position = positions[tensor.rule.group]
    if share := _held_share(tensor.rule, tensor.shape, position, size, held):
        return share
    raise UnsupportedStateError(
        f"{tensor.name} is not laid out as its strategy says: this rank holds {held} "
        f"under {tensor.rule}. asyncckpt cannot save this set-up."
    )


@lru_cache(maxsize=4096)
def _held_share(
    rule: Rule, shape: Shape, position: int, size: int, held: Region
) -> Region | None:
    """Return what the rule gives this position to write, if that lies in ``held``."""
    if not rule.fits(shape, size):
        return None
    share = rule.share(shape, position, size)
    is_held = (
        share == held.between(share.start, share.stop)
        and held.start <= share.start
        and share.stop <= held.stop
    )
    return share if is_held or not share.numel else None


def _check_names(pieces: Sequence[Piece]) -> None:
    seen = set()
    for piece in pieces:
        for name in (piece.tensor.name, *piece.tensor.aliases):
            if name in seen:
                raise UnsupportedStateError(
                    f"Two tensors would both be called {name}. Rename one of them."
                )
            seen.add(name)
