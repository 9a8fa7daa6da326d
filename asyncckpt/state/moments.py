"""Lists the state of an optimizer of a known class as pieces.

Most of a job's tensors are such state. Each save looks at every one of them, but makes
their pieces anew only if their outline has changed.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncckpt import strategies
from asyncckpt.format.pieces import Piece, TensorInfo
from asyncckpt.format.regions import Shape, whole
from asyncckpt.strategies.layout import DTYPE_NAMES, OptimizerParam
from asyncckpt.strategies.optimizers import Family, OptimizerView, state_name
from asyncckpt.strategies.subclasses import PLAIN_CLASSES

_NUMBER = whole(())
_placement = attrgetter(
    "name", "shape", "region", "rule", "scattered", "announces", "duplicate"
)


class Outline(NamedTuple):
    """All that the pieces depend on. It refers to no live object."""

    optimizer: str
    family: Family
    first_source: int
    fenced: bool
    # Each weight: the number of its slot, where it begins in that, and its placement.
    weights: list[tuple[int, int, tuple[Any, ...]]]
    # Each entry of the state: the number of its slot, its key, and its type.
    entries: list[tuple[int, str, torch.dtype]]


class LiveState(NamedTuple):
    """An optimizer's entries, in the order of an `Outline`'s."""

    entries: list[tuple[int, str, torch.dtype]]
    values: list[object]  # as the optimizer has them
    memory: list[Tensor]  # this rank's part of each


@dataclass
class StatePieces:
    outline: Outline
    pieces: list[Piece] = field(default_factory=list)
    duplicates: list[str] = field(default_factory=list)  # what another stage stores
    names: list[str] = field(default_factory=list)  # for each entry; empty for padding


def read_state(view: OptimizerView) -> LiveState | None:
    """Return the optimizer's state, if all of it is what its class keeps."""
    if (family := view.family) is None:
        return None
    entries, values, memory = [], [], []
    moments, counters, strided = family.moments, family.counters, torch.strided
    for number, slot in enumerate(view.slots):
        holder = view.holders[number]
        shape = _plain_shape(holder)
        # `state` is a defaultdict, and a parameter without any must stay so.
        for key, value in slot.owner.state.get(slot.key, {}).items():
            data, is_plain = value, type(value) is Tensor
            if value is None:
                continue
            if key in moments:
                if not (is_plain and value.shape == shape and value.layout is strided):
                    data = _unwrapped_moment(value, holder)
            elif key not in counters:
                return None
            elif not is_plain or value.ndim:
                data = torch.tensor(value, device="cpu") if type(value) is int else None
            if data is None:
                return None
            entries.append((number, key, data.dtype))
            values.append(value)
            memory.append(data)
    return LiveState(entries, values, memory)


def foresee_state(view: OptimizerView) -> LiveState | None:
    """`read_state`, or before the first step, stand-ins for what that will create."""
    live, family = read_state(view), view.family
    if live is None or live.entries or family is None:
        return live
    count_type = torch.int64 if family.integer_counters else torch.float32
    count_on = cache(lambda device: torch.empty((), dtype=count_type, device=device))
    for number, (slot, holder) in enumerate(zip(view.slots, view.holders, strict=True)):
        weights = [param for param, _ in holder.members if param.live.requires_grad]
        if not any(param.region.numel or not param.scattered for param in weights):
            continue
        group, like = view.inner.param_groups[slot.group], strategies.local_of(slot.key)
        count = count_on(like.device if family.counts_on_device(group) else "cpu")
        state = dict.fromkeys(family.counters, count)
        state |= dict.fromkeys(family.moments_for(group), like)
        for key, data in state.items():
            live.entries.append((number, key, data.dtype))
            live.values.append(data)
            live.memory.append(data)
    return live


def weights_of(view: OptimizerView) -> list[tuple[int, int, tuple[Any, ...]]]:
    return [
        (number, at, _placement(param))
        for number, holder in enumerate(view.holders)
        for param, at in holder.members
    ]


def make_pieces(outline: Outline) -> StatePieces:
    made, fenced = StatePieces(outline), outline.fenced
    by_slot: dict[int, list[tuple[Any, ...]]] = {}
    for number, at, (name, *rest) in outline.weights:
        stem = state_name(outline.optimizer, name, "")
        by_slot.setdefault(number, []).append((stem, at, *rest))
    entries = enumerate(outline.entries, outline.first_source)
    for source, (number, key, torch_type) in entries:
        weights, dtype = by_slot.get(number, ()), DTYPE_NAMES[torch_type]
        made.names.append(weights[0][0] + key if weights else "")
        for stem, at, shape, region, rule, scattered, announces, duplicate in weights:
            if duplicate:
                made.duplicates.append(stem + key)
            if duplicate or (scattered and not region.numel):
                continue
            if key in outline.family.moments:
                tensor = TensorInfo(stem + key, dtype, shape, "moment", rule)
            else:
                tensor = TensorInfo(stem + key, dtype, (), "counter")
                region, at = _NUMBER, 0
            made.pieces.append(
                Piece(tensor, region, source, at, False, fenced, scattered, announces)
            )
    return made


def _plain_shape(holder: OptimizerParam) -> Shape | None:
    """Return the shape of the moments, if they are likely to be plain tensors."""
    if (like := holder.like) is None:
        return (holder.members[0][0].region.numel,) if holder.members else None
    return like.shape if type(like) in PLAIN_CLASSES else None


def _unwrapped_moment(value: object, holder: OptimizerParam) -> Tensor | None:
    if holder.like is None or not isinstance(value, Tensor):
        return None
    return strategies.local_like(value, holder.like)
