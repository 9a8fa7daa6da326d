"""Loads the state of an optimizer whose meaning we do not know, into its own layout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.state.optimizers import OptimizerView, SavedOptimizer
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.models import UNEXPECTED


def fits(
    context: Context, name: str, view: OptimizerView, saved: SavedOptimizer
) -> bool:
    """Whether each slot here holds just the elements that a saved one did."""
    if not isinstance(saved.state_dict, dict):
        raise DamagedCheckpointError(f"the state of {name} is malformed")
    component = context.saved.manifest.components[name]
    labels = view.labels()
    with_state = [label for label in saved.state_dict if label]
    # L-BFGS keeps vectors over all its parameters, in their order, under the first.
    by_position = len(with_state) < 2 and (
        with_state or "whole" in saved.state_dict.get("", ())
    )
    replicated = any(
        p.rule and p.rule.replicas > 1 for h in view.holders for p, _ in h.members
    )
    resized = _resized(context, view, labels)
    if component.differs_by_rank and not (
        context.same_layout or (context.same_ranks and not replicated)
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
        context.refuse_recut(f"the state of {name} ({component.type})")
    return not unplaced


def _resized(context: Context, view: OptimizerView, labels: list[str]) -> set[str]:
    return {
        label
        for label, holder in zip(labels, view.holders, strict=True)
        for param, _ in holder.members
        if (stored := context.find(param.name)) and stored.shape != param.shape
    }


def prepare(
    view: OptimizerView, state: dict[str, Any], options: list[dict[str, Any]]
) -> Step:
    optimizer, labels = view.inner, view.labels()
    form = state[""]
    by_slot = {
        index: state[label] for index, label in enumerate(labels) if label in state
    }
    if "whole" in form:
        state_dict = form["whole"]
    else:
        groups = [
            {**live, **saved, "params": []}
            for live, saved in zip(optimizer.param_groups, options, strict=True)
        ]
        for index, slot in enumerate(view.slots):
            groups[slot.group]["params"].append(index)
        rest = form["rest"]
        state_dict = {**rest, "state": rest["state"] | by_slot, "param_groups": groups}

    def apply() -> None:
        if view.keeps_tensors:
            for index, saved in by_slot.items():
                _refill(optimizer.state.get(view.slots[index].key, {}), saved)
        # Copies, since load_state_dict is free to take its argument apart.
        exact = {index: dict(saved) for index, saved in by_slot.items()}
        with view.attached():
            optimizer.load_state_dict(state_dict)
        is_torchs = (
            type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict
        )
        for index, saved in exact.items():
            _undo_casts(
                optimizer.state.get(view.slots[index].key, {}), saved, is_torchs
            )

    return apply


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
    """torch casts state to its parameter's dtype, and mangles strings and deques."""
    for key in saved.keys() & live.keys():
        value, loaded = saved[key], live[key]
        if isinstance(value, Tensor) and isinstance(loaded, Tensor):
            if value.dtype != loaded.dtype or (is_torchs and not value.ndim):
                live[key] = value.to(loaded.device) if value.ndim else value
        elif is_torchs or isinstance(value, str):
            live[key] = value
