"""Compares two checkpoints' tensors and Python values, by their names."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import Raw

from asyncckpt.cli import forms, stages
from asyncckpt.cli.output import shape_text
from asyncckpt.cli.tally import Difference, tally_pairs
from asyncckpt.errors import format_truncated
from asyncckpt.format import values
from asyncckpt.format.dtypes import SAFETENSORS_NAME
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.omissions import unread_classes
from asyncckpt.load.verify import Progress

_Key = tuple[str, int]  # a tensor's name, and the rank that stored it apart
_Tensors = dict[str, TensorInfo]
# Of these, each tool records more or less. Other objects record what they like.
_PARTLY_RECORDED = ("optimizer", "counters", "rng")
# One tool may keep these, and another not at all.
_TOOLS_OWN = ("counters", "data", "rng")


@dataclass
class Comparison:
    count: int = 0  # of the tensors and objects
    differences: list[Difference] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # what one tool does not keep


def compare(
    first: CheckpointSource,
    second: CheckpointSource,
    is_selected: Callable[[str], bool],
    progress: Progress | None,
) -> Comparison:
    for reader in (first, second):
        with reader.naming_damage():
            reader.fetch_indexes(range(reader.manifest.world_size))
    objects = first.manifest.components | second.manifest.components
    chosen = list(filter(is_selected, objects))
    result = Comparison(len(chosen))
    is_imported = first.manifest.is_imported or second.manifest.is_imported
    if is_imported:
        sides = forms.align(first, second)
        ones, others = (_comparable(*pair, chosen) for pair in (sides, sides[::-1]))
        states = [_compare_forms(name, *sides, result) for name in chosen]
        result.not_compared += _ranks_copies(first, second, is_selected)
        unread = unread_classes(first) | unread_classes(second)
        states += [
            Difference(name, "unread", f"holds a pickled {cls}: not compared")
            for name, cls in unread.items()
            if name in chosen
        ]
    else:
        ones, others = first.saved.tensors, second.saved.tensors
        is_resplit = stages.are_split_apart(first, second)
        states = [_compare_state(n, first, second, is_resplit) for n in chosen]
    found: dict[_Key, Difference | None] = {}
    pairs: dict[tuple[TensorInfo, TensorInfo], list[_Key]] = {}  # ties are read once
    for (name, rank), one, other in _side_by_side(first, second, ones, others):
        if is_selected(name):
            found[name, rank] = _unlike(name, one, other, first, second)
            if one and other and not found[name, rank]:
                pairs.setdefault((one, other), []).append((name, rank))
    tallies = tally_pairs(first, second, list(pairs), progress)
    for (pair, tied), tally in zip(pairs.items(), tallies, strict=True):
        # One tool counts steps in an integer, and another in a float.
        is_count = is_imported and "counter" in (pair[0].kind, pair[1].kind)
        if tally.changed or (pair[0].dtype != pair[1].dtype and not is_count):
            found |= {key: tally.difference(key[0], *pair) for key in tied}
    tensors = [replace(d, rank=rank or None) for (_, rank), d in found.items() if d]
    result.count += len({name for name, _ in found})
    result.differences = [*tensors, *filter(None, states)]
    return result


def _comparable(side: forms.Side, opposite: forms.Side, chosen: list[str]) -> _Tensors:
    """Leave out the tensors of an object that is reported as missing altogether."""
    missing = set(chosen) - opposite.components.keys()
    return {n: t for n, t in side.tensors.items() if side.owner(n) not in missing}


def _ranks_copies(
    first: CheckpointSource,
    second: CheckpointSource,
    is_selected: Callable[[str], bool],
) -> list[str]:
    """Another tool keeps one copy of a tensor that each of our ranks may have."""
    names = {
        name
        for reader in (first, second)
        for rank in range(1, reader.manifest.world_size)
        for name, tensor in _stored_by(reader, rank).items()
        if is_selected(name) and tensor.kind != "counter"
        if reader.saved.tensors.get(name, tensor) != tensor
    }
    listed = format_truncated(sorted(names), 3)
    return [f"the other ranks' copies of {listed}"] if names else []


def _compare_forms(
    name: str, one: forms.Side, other: forms.Side, result: Comparison
) -> Difference | None:
    """Compare the values that both keep for an object, whatever their form."""
    if name not in one.components or name not in other.components:
        side = one if name in one.components else other
        is_empty = not side.leaves(name, 0) and name not in map(
            side.owner, side.tensors
        )
        if not is_empty and side.components[name].kind in _TOOLS_OWN:
            result.not_compared.append(f"{name}, which only one of them has")
            return None
        return None if is_empty else _one_sided(name, is_added=side is other)
    same_world = _have_same_ranks(one.source, other.source)
    kind, lone = one.components[name].kind, set[str]()
    compared = set()
    for rank in range(one.source.manifest.world_size if same_world else 1):
        packed = tuple(
            bytes(side.source.index(rank).values.get(name, b""))
            for side in (one, other)
        )
        if packed in compared:
            continue
        compared.add(packed)
        ones, others = one.leaves(name, rank), other.leaves(name, rank)
        apart = ones.keys() ^ others.keys()
        unequal = {path for path in ones.keys() - apart if ones[path] != others[path]}
        if kind in _PARTLY_RECORDED:
            lone |= _keys(apart)
        else:
            unequal |= apart
        if unequal:
            detail = f"Python values: {format_truncated(sorted(_keys(unequal)), 4)}"
            return Difference(name, "state", detail, rank=rank or None)
    if lone:
        listed = format_truncated(sorted(lone), 6)
        result.not_compared.append(f"{name}'s {listed}, which only one of them has")
    if kind == "rng" and not same_world:
        result.not_compared.append(f"the other ranks' {name}")
    return None


def _keys(paths: set[tuple[str, ...]]) -> set[str]:
    return {path[0] if path else "value" for path in paths}


def _side_by_side(
    first: CheckpointSource, second: CheckpointSource, ones: _Tensors, others: _Tensors
) -> Iterator[tuple[_Key, TensorInfo | None, TensorInfo | None]]:
    """Yield the shared tensors of both, then those that each rank stored for itself."""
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
            is_new = (one and name not in first.saved.tensors) or (
                other and name not in second.saved.tensors
            )
            is_listed = (name, rank) in listed or (
                one and one == first.saved.tensors.get(name)
            )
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
