"""Loads the state of an optimizer whose meaning we do not know, into its own layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from asyncckpt.state.optimizer_code import has_loading_hooks, is_unchanged
from asyncckpt.state.restore.context import Context
from asyncckpt.state.restore.groups import OptionSetter
from asyncckpt.state.restore.models import UNEXPECTED
from asyncckpt.state.restore.optimizer_parts import JoinedOptimizer
from asyncckpt.strategies import local_of
from asyncckpt.strategies.optimizers import OptimizerView, options_of
from asyncckpt.strategies.subclasses import is_composite


def fits(context: Context, view: OptimizerView, joined: JoinedOptimizer) -> bool:
    """Whether each slot here holds just the elements that a saved one did."""
    name, saved, labels = view.name, joined.value, view.labels()
    component = context.saved.manifest.components[name]
    with_state = [label for label in saved.state_dict if label]
    by_position = joined.by_position or joined.stateful == 1
    replicated = any(
        p.rule and p.rule.replicas > 1 for h in view.holders for p, _ in h.members
    )
    resized = _resized(context, view, labels)
    # Where stages differ, each tensor tells whether it is bound to its rank.
    if (
        component.differs_by_rank
        and not component.staged
        and not (context.same_layout or (context.same_ranks and not replicated))
    ):
        unplaced = with_state or saved.slots
    elif by_position and (labels != saved.slots or resized):
        unplaced = saved.slots
    else:
        live = set(labels)
        names = {label.rpartition("@")[0] or label for label in live}
        unplaced = []
        for label in with_state:
            if label in resized:
                reason = "Shapes differ"
            elif label in live:
                continue
            elif label in names or "@" in label or len(live - names):
                unplaced.append(label)
                continue
            else:
                reason = UNEXPECTED
            context.misfits[reason].append(f"the state of {name} for {label}")
            del saved.state_dict[label]
    if unplaced:
        context.refuse_recut(f"the state of {name} ({joined.types[0]})")
    return not unplaced


def _resized(context: Context, view: OptimizerView, labels: list[str]) -> set[str]:
    return {
        label
        for label, holder in zip(labels, view.holders, strict=True)
        for param, _ in holder.members
        if (stored := context.find(param.name)) and stored.shape != param.shape
    }


def load(
    view: OptimizerView,
    state: dict[str, Any],
    options: list[dict[str, Any]],
    handed: list[dict[str, Any]],
    setter: OptionSetter,
) -> None:
    """Call ``load_state_dict``. Its groups have the ``handed`` options.

    Those differ from the groups' real ``options`` where saving code had edited them.
    """
    optimizer, labels, form = view.inner, view.labels(), state[""]
    by_slot = {
        index: state[label] for index, label in enumerate(labels) if label in state
    }
    if "whole" in form:
        state_dict = form["whole"]
    else:
        groups = _groups(view, handed, setter)
        rest = form["rest"]
        state_dict = {**rest, "state": rest["state"] | by_slot, "param_groups": groups}
    if view.keeps_tensors:
        for index, saved in by_slot.items():
            _refill(optimizer.state.get(view.slots[index].key, {}), saved)
    # Copies, since load_state_dict is free to take its argument apart.
    converted = {(label, key) for label, key in form.get("converted", ())}
    exact = {
        index: {k: v for k, v in saved.items() if (labels[index], k) not in converted}
        for index, saved in by_slot.items()
    }
    before = [(group, options_of(group)) for group in optimizer.param_groups]
    with view.attached():
        optimizer.load_state_dict(state_dict)
    method = type(optimizer).load_state_dict
    is_torchs = method is Optimizer.load_state_dict and not has_loading_hooks(optimizer)
    for index, saved in exact.items():
        _undo_casts(optimizer.state.get(view.slots[index].key, {}), saved, is_torchs)
    for group, (old, had), found in zip(
        optimizer.param_groups, before, options, strict=False
    ):
        if group is old and is_unchanged(options_of(group), had):
            setter.set(group, found)  # Its load_state_dict leaves groups alone.


def _groups(
    view: OptimizerView, options: list[dict[str, Any]], setter: OptionSetter
) -> list[dict[str, Any]]:
    """The groups of a ``state_dict``. Hooks still see the live ones unchanged."""
    copies: dict[int, Tensor] = {}
    groups: list[dict[str, Any]] = []
    for live, saved in zip(view.inner.param_groups, options, strict=True):
        group = {
            key: copies.setdefault(id(v), v.clone()) if isinstance(v, Tensor) else v
            for key, v in live.items()
        }
        setter.set(group, saved)
        groups.append({**group, "params": []})
    for index, slot in enumerate(view.slots):
        groups[slot.group]["params"].append(index)
    return groups


def _refill(live: dict[str, Any], saved: dict[str, Any]) -> None:
    for key, value in saved.items():
        old = live.get(key)
        if (
            isinstance(old, Tensor)
            and isinstance(value, Tensor)
            and (old.shape, old.dtype) == (value.shape, value.dtype)
        ):
            saved[key] = old.copy_(value)


def _undo_casts(live: dict[str, Any], saved: dict[str, Any], is_torchs: bool) -> None:
    """Undo torch's casts to the weight's dtype, and its mangling of strings."""
    for key in saved.keys() & live.keys():
        value, loaded = saved[key], live[key]
        if isinstance(value, Tensor) and isinstance(loaded, Tensor):
            was_cast = value.dtype != loaded.dtype and (
                is_torchs or _is_cast_of(loaded, value)
            )
            if was_cast or (is_torchs and not value.ndim):
                live[key] = value.to(loaded.device) if value.ndim else value
        elif is_torchs or isinstance(value, str):
            live[key] = value


def _is_cast_of(loaded: Tensor, saved: Tensor) -> bool:
    """Whether loading code has done no more to ``saved`` than change its type."""
    loaded, saved = local_of(loaded), local_of(saved)
    if is_composite(loaded) or is_composite(saved):
        return type(loaded) is type(saved)
    return loaded.shape == saved.shape and torch.allclose(
        loaded, saved.to(loaded), rtol=0, atol=0, equal_nan=True
    )
