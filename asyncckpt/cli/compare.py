"""Compares two checkpoints' contents, a window at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from msgspec import Raw
from torch import Tensor

from asyncckpt.cli import stages
from asyncckpt.cli.output import shape_text
from asyncckpt.format import values
from asyncckpt.format.dtypes import SAFETENSORS_NAME
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.load import stream
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.verify import Progress

_ELEMENTS_AT_ONCE = 1 << 20  # Each is held several times over, in double precision.
_Key = tuple[str, int]  # a tensor's name, and the rank that stored it apart


@dataclass
class Difference:
    """``kind`` is added, removed, shape, dtype, values, state or per-rank."""

    name: str
    kind: str
    detail: str
    changed: int | None = None  # elements
    max_abs: float | None = None
    relative: float | None = None  # the difference's norm over the first tensor's
    rank: int | None = None  # None for a shared tensor, and for rank 0's own


def compare(
    first: CheckpointSource,
    second: CheckpointSource,
    is_selected: Callable[[str], bool],
    progress: Progress | None,
) -> tuple[int, list[Difference]]:
    """Return how many tensors and objects were compared, and those that differ."""
    for reader in (first, second):
        with reader.naming_damage():
            reader.fetch_indexes(range(reader.manifest.world_size))
    found: dict[_Key, Difference | None] = {}
    pairs: dict[tuple[TensorInfo, TensorInfo], list[_Key]] = {}  # ties are read once
    for (name, rank), one, other in _side_by_side(first, second):
        if is_selected(name):
            found[name, rank] = _unlike(name, one, other, first, second)
            if one and other and not found[name, rank]:
                pairs.setdefault((one, other), []).append((name, rank))
    tallies = _tally(first, second, list(pairs), progress)
    for (pair, tied), tally in zip(pairs.items(), tallies, strict=True):
        if tally.changed or pair[0].dtype != pair[1].dtype:
            found |= {key: tally.difference(key[0], *pair) for key in tied}
    objects = first.manifest.components | second.manifest.components
    chosen = list(filter(is_selected, objects))
    is_resplit = stages.are_split_apart(first, second)
    states = filter(
        None, (_compare_state(n, first, second, is_resplit) for n in chosen)
    )
    tensors = [replace(d, rank=rank or None) for (_, rank), d in found.items() if d]
    return len({name for name, _ in found}) + len(chosen), [*tensors, *states]


def _side_by_side(
    first: CheckpointSource, second: CheckpointSource
) -> Iterator[tuple[_Key, TensorInfo | None, TensorInfo | None]]:
    """Yield the shared tensors of both, then those that each rank stored for itself."""
    ones, others = first.saved.tensors, second.saved.tensors
    listed = set()
    for name in ones | others:
        one, other = ones.get(name), others.get(name)
        known = one or others[name]
        listed.add(key := (name, known.home if first.saved.is_staged(name) else 0))
        yield key, one, other
    same_world = _have_same_ranks(first, second)
    for rank in range(1, max(first.manifest.world_size, second.manifest.world_size)):
        own, other_own = _stored_by(first, rank), _stored_by(second, rank)
        for name in own | other_own:
            one, other = own.get(name), other_own.get(name)
            is_new = (one and name not in ones) or (other and name not in others)
            is_listed = (name, rank) in listed or (one and one == ones.get(name))
            if not is_listed and (is_new or (one and other and same_world)):
                yield (name, rank), one, other


def _stored_by(reader: CheckpointSource, rank: int) -> dict[str, TensorInfo]:
    """Return the copies that ``rank`` stored apart, alone or first in a group."""
    if rank >= reader.manifest.world_size:
        return {}
    own = reader.saved.own(rank).items()
    return {name: t for name, t in own if reader.saved.holders(t)[0] == rank}


def _have_same_ranks(first: CheckpointSource, second: CheckpointSource) -> bool:
    return first.manifest.world_size == second.manifest.world_size


def _unlike(
    name: str,
    one: TensorInfo | None,
    other: TensorInfo | None,
    first: CheckpointSource,
    second: CheckpointSource,
) -> Difference | None:
    """Return why the two tensors cannot be compared element by element, if so."""
    if one is None or other is None:
        return _one_sided(name, is_added=one is None)
    if one.shape != other.shape:
        shapes = f"{shape_text(one.shape)} to {shape_text(other.shape)}"
        return Difference(name, "shape", f"shape {shapes}")
    by_rank = (
        not (first.saved.is_shared(one) or second.saved.is_shared(other))
        and first.saved.holders(one) == second.saved.holders(other)
        and _have_same_ranks(first, second)
    )
    if not by_rank and (
        first.saved.is_bound_to_ranks(one) or second.saved.is_bound_to_ranks(other)
    ):
        return _not_compared(name)
    if one.dtype != other.dtype and not {one.dtype, other.dtype} <= {*SAFETENSORS_NAME}:
        return Difference(name, "dtype", f"{one.dtype} to {other.dtype}")
    return None


def _not_compared(name: str) -> Difference:
    return Difference(name, "per-rank", "stored per rank: not compared")


def _one_sided(name: str, *, is_added: bool) -> Difference:
    if is_added:
        return Difference(name, "added", "only in the second")
    return Difference(name, "removed", "only in the first")


def _compare_state(
    name: str, first: CheckpointSource, second: CheckpointSource, is_resplit: bool
) -> Difference | None:
    """Compare an object's values on each rank, or across world sizes on rank 0."""
    components = [reader.manifest.components.get(name) for reader in (first, second)]
    if None in components:
        return _one_sided(name, is_added=components[0] is None)
    same_world = _have_same_ranks(first, second)
    if is_resplit:
        is_equal = stages.leaves(first, name) == stages.leaves(second, name)
        return None if is_equal else Difference(name, "state", "Python values")
    for rank in range(first.manifest.world_size if same_world else 1):
        one, other = (_values(reader, name, rank) for reader in (first, second))
        # A model's details give its tensors their meaning. 0.1.0 stored none.
        details = [each.pop("details", None) for each in (one, other)]
        is_model = all(c and c.kind == "model" for c in components)
        if one != other or (is_model and None not in details and len(set(details)) > 1):
            return Difference(name, "state", "Python values", rank=rank or None)
    return None


def _values(reader: CheckpointSource, name: str, rank: int) -> dict[str, Any]:
    with reader.naming_damage():
        packed = reader.index(rank).values.get(name, b"{}")
        return {k: bytes(v) for k, v in values.parse(packed, dict[str, Raw]).items()}


@dataclass
class _Tally:
    changed: int = 0
    max_abs: float = 0.0
    squares: float = 0.0
    first_squares: float = 0.0

    def add(self, one: Tensor, other: Tensor, has_numbers: bool) -> None:
        if one.dtype == other.dtype:  # by bits: NaN equals itself, and -0.0 is not 0.0
            a, b = (part.view(torch.uint8).view(len(part), -1) for part in (one, other))
            unequal = None if torch.equal(a, b) else (a != b).any(dim=1)
        else:
            unequal = _wide(one) != _wide(other)
        if unequal is not None:
            self.changed += int(unequal.count_nonzero())
        if not has_numbers:
            return
        wide = _wide(one)
        self.first_squares += float(torch.linalg.vector_norm(wide).square())
        if unequal is not None:
            gaps = (wide - _wide(other)).abs().masked_fill_(~unequal, 0)
            largest = float(gaps.max())
            if largest > self.max_abs or math.isnan(largest):
                self.max_abs = largest
            self.squares += float(gaps.dot(gaps))

    def difference(self, name: str, one: TensorInfo, other: TensorInfo) -> Difference:
        kind, detail = "values", f"{self.changed:,} of {math.prod(one.shape):,} values"
        if one.dtype != other.dtype:
            kind, detail = "dtype", f"{one.dtype} to {other.dtype}, {detail}"
        if one.dtype not in SAFETENSORS_NAME:
            return Difference(name, kind, detail, self.changed)
        relative = None
        if self.first_squares:
            relative = math.sqrt(self.squares / self.first_squares)
        return Difference(name, kind, detail, self.changed, self.max_abs, relative)


def _wide(part: Tensor) -> Tensor:
    return part.to(torch.complex128 if part.is_complex() else torch.float64)


def _tally(
    first: CheckpointSource,
    second: CheckpointSource,
    pairs: list[tuple[TensorInfo, TensorInfo]],
    progress: Progress | None,
) -> list[_Tally]:
    ones, others = [one for one, _ in pairs], [other for _, other in pairs]
    tallies = [_Tally() for _ in pairs]
    done, total = 0, sum(tensor.nbytes for tensor in ones)
    window_bytes = stream.window_for(first.manifest, second.manifest)
    for window in stream.windows((stream.size_of(*p) for p in pairs), window_bytes):
        for (number, _, _), one, other in zip(
            window,
            stream.read_window(first, ones, window),
            stream.read_window(second, others, window),
            strict=True,
        ):
            has_numbers = ones[number].dtype in SAFETENSORS_NAME
            for at in range(0, len(one), _ELEMENTS_AT_ONCE):
                part = slice(at, at + _ELEMENTS_AT_ONCE)
                tallies[number].add(one[part], other[part], has_numbers)
            done += one.nbytes
        if progress:
            progress(done, total)
    return tallies
