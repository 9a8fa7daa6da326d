"""Puts together an optimizer's saved values from the stages that had its weights."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from msgspec import UNSET

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format import trees, values
from asyncckpt.state.launch import Candidates
from asyncckpt.state.restore.context import Context, GroupSource
from asyncckpt.state.restore.settings import saved_launch
from asyncckpt.state.restore.stored import SavedPart
from asyncckpt.state.restore.tensors import TensorList
from asyncckpt.strategies.layout import Param
from asyncckpt.strategies.optimizers import OptimizerView, SavedGroup, SavedOptimizer


@dataclass
class JoinedOptimizer:
    """Its names are this job's. Weights that another optimizer has now are left out."""

    value: SavedOptimizer
    tensors: TensorList
    types: list[str] = field(default_factory=list)  # of the saved optimizers
    launch: list[Candidates] = field(default_factory=list)  # for each group
    sources: list[GroupSource] = field(default_factory=list)
    is_mixed: bool = False  # whether those keep different kinds of state
    by_position: bool = False  # whether its state fits only the very same slots
    stateful: int = 0  # how many saved slots had state


def names_of(context: Context, param: Param) -> list[str]:
    """Return what a saved optimizer may have called ``param``, the likeliest first."""
    names = [param.name, *param.aliases]
    stored = context.find(param.name)
    if stored and stored.aliases and param.stored_as is None:
        tied = (stored.name, *stored.aliases)
        names += filter(None, (context.stored.live_name(n, stored.home) for n in tied))
    return names


def join_optimizer(context: Context, view: OptimizerView) -> JoinedOptimizer | None:
    chosen = _choose(context, view)
    if not chosen:
        return None
    first = chosen[0][1]
    value = SavedOptimizer(first.family, [], tensor_options=first.tensor_options)
    joined = JoinedOptimizer(value, TensorList(context))
    value.added = joined.tensors.adopt(chosen[0][0], first.added)
    component = context.saved.manifest.components[view.name]
    ours = {n for h in view.holders for p, _ in h.members for n in names_of(context, p)}
    for part, saved in chosen:
        kind = part.packed.type
        joined.types.append(component.type if kind is UNSET else kind)
        joined.is_mixed |= saved.family != first.family
        launch = saved_launch(view.name, part.packed)
        for number, group in enumerate(saved.groups):
            names = (_name_here(context, view, part, p, ours) for p in group.params)
            params = list(filter(None, names))
            if params or not group.params or len(chosen) == 1:
                options = joined.tensors.adopt(part, group.options)
                value.groups.append(SavedGroup(params, options))
                joined.launch.append(launch[number] if number < len(launch) else {})
                joined.sources.append(GroupSource(part, number, len(saved.groups)))
        if not saved.family:
            _add_state(context, view, joined, part, saved, ours)
    return joined


def _choose(
    context: Context, view: OptimizerView
) -> list[tuple[SavedPart, SavedOptimizer]]:
    """Return few saved optimizers that had the weights of ``view``, or else one."""
    what = f"the state of {view.name} is"
    found = [
        (part, values.convert(part.packed.value, SavedOptimizer, what))
        for part in context.stored.candidates(view.name, view.part)
    ]
    if len(found) < 2:
        return found
    params = [param for holder in view.holders for param, _ in holder.members]
    saved_names = [
        {context.stored.live_name(n, part.rank) for g in saved.groups for n in g.params}
        for part, saved in found
    ]
    covers: list[set[str]] = [set() for _ in found]
    for param in params:
        # By its likeliest name, since tensors that are merely equal are aliases too.
        names = names_of(context, param)
        name = next((n for n in names if any(n in each for each in saved_names)), None)
        for cover, each in zip(covers, saved_names, strict=True):
            if name and name in each:
                cover.add(param.name)
    chosen: list[tuple[SavedPart, SavedOptimizer]] = []
    covered: set[str] = set()
    for at in sorted(range(len(found)), key=lambda at: -len(covers[at])):
        if not chosen or covers[at] - covered:
            chosen.append(found[at])
            covered |= covers[at]
    return chosen


def _name_here(
    context: Context, view: OptimizerView, part: SavedPart, name: str, ours: set[str]
) -> str | None:
    """Return the live name of a saved weight, or None if it is another part's now."""
    live = context.stored.live_name(name, part.rank)
    if live is None or live in ours:
        return live
    if live in context.param_names:
        siblings = (
            other for other in context.job.optimizers if other.name == view.name
        )
        is_theirs = any(live in context.stepped_names(other) for other in siblings)
        return None if is_theirs else live
    return None if context.stored.is_claimed(name) else live


def _add_state(
    context: Context,
    view: OptimizerView,
    joined: JoinedOptimizer,
    part: SavedPart,
    saved: SavedOptimizer,
    ours: set[str],
) -> None:
    """Add the state of an optimizer of no known family, by its slots' labels."""
    if not isinstance(saved.state_dict, dict):
        raise DamagedCheckpointError(f"the state of {view.name} is malformed")

    def label_here(label: str) -> str | None:
        name, at, digest = label.partition("@")
        live = _name_here(context, view, part, name, ours) if name else ""
        return None if live is None else live + at + digest

    value = joined.value
    stateful = sum(bool(label) for label in saved.state_dict)
    is_single = stateful == 1 < len(saved.slots) or "whole" in saved.state_dict.get(
        "", ()
    )
    # State that lies under one label may be about all slots, so those must all be here.
    labels = (label_here(slot) or (slot if is_single else None) for slot in saved.slots)
    value.slots += filter(None, labels)
    state: dict[str, Any] = value.state_dict or {}
    for label, node in saved.state_dict.items():
        here = label_here(label)
        if here is None and is_single:
            here = label
        if here is not None and here not in state:
            state[here] = joined.tensors.adopt(part, node)
            origin = context.stored.origin(here)
            if origin and origin.rank is not None:
                for number in trees.tensors(state[here]).values():
                    context.stored.choose(joined.tensors.stored[number])
    value.state_dict = state
    # L-BFGS keeps vectors over all its parameters, in their order, under the first.
    joined.by_position |= is_single
    joined.stateful += stateful
