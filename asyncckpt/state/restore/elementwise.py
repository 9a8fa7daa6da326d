"""Plans the load of optimizer state that can be cut as the weights are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from asyncckpt import strategies
from asyncckpt.errors import format_truncated
from asyncckpt.format.dtypes import torch_dtype
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.groups import Groups
from asyncckpt.strategies.layout import DTYPE_NAMES, OptimizerParam, Param
from asyncckpt.strategies.optimizers import (
    Family,
    OptimizerView,
    Slot,
)
from asyncckpt.strategies.subclasses import is_subclass


class Elementwise:
    """Builds each slot's state directly, since a dummy step would move the weights."""

    def __init__(
        self,
        context: Context,
        name: str,
        view: OptimizerView,
        family: Family,
        groups: Groups,
        same_class: bool,
    ) -> None:
        self._context, self._name, self._family = context, name, family
        self._groups, self._same_class = groups, same_class
        self._zeroed: list[str] = []
        self._slots = [
            (slot, *self._plan(slot, holder))
            for slot, holder in zip(view.slots, view.holders, strict=True)
        ]
        if self._zeroed:
            context.notes.append(
                f"{name} had no state for "
                f"{format_truncated(dict.fromkeys(self._zeroed))}. Here they share a "
                "flat buffer with weights that had, so their moments start at 0."
            )

    def prepare(self) -> Step:
        states, uneven = [], False
        owners = {id(slot.owner): slot.owner for slot, _, _ in self._slots}
        are_integers = {key: _counts_in_integers(each) for key, each in owners.items()}
        for slot, moments, counters in self._slots:
            state: dict[str, Any] = {}
            for key, found in counters.items():
                highest = found[0]
                if len(found) > 1:
                    uneven |= len({tensor.item() for tensor in found}) > 1
                    highest = max(found, key=Tensor.item)
                state[key] = _counter(
                    highest, slot, self._family, are_integers[id(slot.owner)]
                )
            states.append((slot, state | moments))
        if uneven:
            self._context.notes.append(
                f"Weights that {self._name} had stepped unequally often share one "
                "count here. It is the highest of theirs."
            )

        def apply() -> None:
            for slot, state in states:
                live = slot.owner.state
                for key, value in live.get(slot.key, {}).items():
                    if (
                        key in self._family.counters
                        and key in state
                        and _alike(value, state[key])
                    ):
                        # In place, since a CUDA graph may refer to it.
                        state[key] = value.copy_(state[key])
                if state:
                    live.setdefault(slot.key, {}).clear()
                    live[slot.key].update(state)
                else:
                    live.pop(slot.key, None)

        return apply

    def _plan(
        self, slot: Slot, holder: OptimizerParam
    ) -> tuple[dict[str, Tensor], dict[str, list[Tensor]]]:
        members = [
            (param, at, self._groups.saved_name(param))
            for param, at in holder.members
            if param.region.numel or not param.scattered
        ]
        moments: dict[str, Tensor] = {}
        stateful: dict[str, None] = {}
        for key in self._family.moments:
            found = []
            for param, at, name in members:
                stored = (
                    self._context.stored.find_state(self._name, name, key)
                    if name
                    else None
                )
                if name and stored and self._context.fits(stored, param, stored.name):
                    found.append((stored, param, at))
                    stateful[name] = None
            if found:
                if has_gaps := len(found) < len(members):
                    have = {id(param) for _, param, _ in found}
                    self._zeroed += [p.name for p, _, _ in members if id(p) not in have]
                moments[key] = self._moment(slot, holder, key, found, has_gaps)
        counters = {
            key: found_counters
            for key in self._family.counters
            if (found_counters := self._counters_of(stateful, key))
        }
        return moments, counters

    def _moment(
        self,
        slot: Slot,
        holder: OptimizerParam,
        key: str,
        found: list[tuple[TensorInfo, Param, int]],
        has_gaps: bool,
    ) -> Tensor:
        stored, first, _ = found[0]
        weight = self._context.find(first.name)
        # Moments keep their saved type, unless the weight's own has changed.
        unchanged = (
            self._same_class
            and weight
            and weight.dtype == DTYPE_NAMES[first.data.dtype]
        )
        dtype = torch_dtype(stored.dtype) if unchanged else first.data.dtype
        like = holder.like
        if like is None:
            like = first.data.new_empty(1).expand(first.region.numel)
        # State that is there is filled in place: a second copy may not fit the device.
        tensor = slot.owner.state.get(slot.key, {}).get(key)
        data = (
            strategies.local_like(tensor, like) if isinstance(tensor, Tensor) else None
        )
        live = data is not None and data.dtype == dtype and not has_gaps
        if data is None or not live:
            # A subclass decides of which class its zeros are, as for the optimizer.
            make = (
                torch.zeros_like
                if is_subclass(strategies.shard_of(like))
                else torch.empty_like
            )
            tensor = make(like, dtype=dtype, requires_grad=False)
            data = strategies.local_of(tensor)
            if sum(param.region.numel for _, param, _ in found) < data.numel():
                data.zero_()  # padding, or weights that had no state
        for stored, param, at in found:
            if self._context.castable(stored, dtype, stored.name):
                self._context.items.append(
                    ReadItem(stored, param.region, data, at, live)
                )
        assert isinstance(tensor, Tensor)
        return tensor

    def _counters_of(self, names: dict[str, None], key: str) -> list[Tensor]:
        found = (
            self._context.stored.find_state(self._name, name, key) for name in names
        )
        return [
            self._context.fresh(stored)
            for stored in found
            if stored and not stored.shape
        ]


def _counts_in_integers(optimizer: Any) -> bool:
    family = strategies.family_of(optimizer)
    return bool(family and family.integer_counters)


def _counter(
    value: Tensor, slot: Slot, family: Family, is_integer: bool
) -> Tensor | int:
    """The count in the form and on the device that this optimizer keeps it in."""
    if is_integer:
        return int(value)
    if not value.is_floating_point():
        value = value.float()
    group = slot.owner.param_groups[slot.group]
    on_device = family.counts_on_device(group)
    return value.to(strategies.local_of(slot.key).device) if on_device else value


def _alike(one: object, other: object) -> bool:
    return (
        type(one) is Tensor
        and type(other) is Tensor
        and (one.shape, one.dtype, one.device)
        == (other.shape, other.dtype, other.device)
    )
