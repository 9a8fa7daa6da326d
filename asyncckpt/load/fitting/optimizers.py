"""Gives a live optimizer the state of a saved one, whose class is not recorded."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import msgspec

from asyncckpt.errors import format_truncated
from asyncckpt.format.pieces import Component, Kind
from asyncckpt.format.values import TensorRef
from asyncckpt.load.fitting.fit import Fit, NumberRef
from asyncckpt.load.fitting.params import LiveParam, SavedParam, pair_params
from asyncckpt.load.sources.builder import ValuePacker
from asyncckpt.load.sources.state_dicts import OptimizerState
from asyncckpt.state.restore.groups import KERNEL_OPTIONS
from asyncckpt.strategies.layout import Param
from asyncckpt.strategies.optimizers import (
    OPTIONAL_MOMENTS,
    Family,
    OptimizerView,
    SavedGroup,
    SavedOptimizer,
    options_of,
    state_name,
    type_name,
)

_DECOUPLED = "decoupled_weight_decay"
# Options that a class has gained in some version, or has only in some libraries.
_NOT_TELLING = (*KERNEL_OPTIONS, _DECOUPLED, "maximize")
# Of the optimizers that keep state under the same keys, only some have these options.
_TELLING = ("eps", "betas", "momentum")


def fit_optimizer(fit: Fit, view: OptimizerView) -> None:
    name, groups = view.name, _live_groups(fit, view)
    keys = [key for group in groups for param in group for key in param.keys]
    found = fit.choose(name, "optimizer", keys, view.part)
    if found is None:
        return
    saved = fit.optimizer(found)
    is_usable = fit.is_readable(name, found.value) and _is_alike(fit, view, saved)
    if saved.is_positional and len(groups) > len(saved.groups):
        groups = _live_groups(fit, view, joins_meshes=True)
    paired = pair_params(fit, name, saved, groups) if is_usable else None
    if paired is None:
        fit.account_for(found.value)
        return
    packer = ValuePacker(fit.listing, name, lambda ref: "moment", ties=False)
    value = SavedOptimizer(view.family and view.family.name, [])
    for number, group in enumerate(saved.groups):
        params = [param for param, each in paired.items() if each.group == number]
        options = {k: v for k, v in group.options.items() if k != "step"}
        options = packer.node(
            options if view.family else group.options, f"group_{number}"
        )
        value.groups.append(SavedGroup(params, options))
    if view.family:
        _add_state(fit, name, paired)
        value.added = packer.node(saved.rest or None, "added")
    else:
        states = {param: each.state for param, each in paired.items() if each.state}
        value.slots = [p.name for group in groups for p in group]
        rest = {"rest": {"state": {}, **saved.rest}}
        value.state_dict = packer.node({**states, "": rest})
    _compare_decay(fit, view, saved)
    if unowned := [param.name for param in fit.job.foreign[name] if not view.part]:
        fit.withheld.update(unowned)
        fit.notes.append(
            f"No model has {format_truncated(unowned, 3)}, so the checkpoint does not "
            "either. Restore those weights yourself."
        )
    fit.listing.add_value(
        name, Component("optimizer"), packer, value=msgspec.to_builtins(value)
    )


def _live_groups(
    fit: Fit, view: OptimizerView, *, joins_meshes: bool = False
) -> list[list[LiveParam]]:
    groups: list[list[Param]] = [[] for _ in view.inner.param_groups]
    for slot, holder in zip(view.slots, view.holders, strict=True):
        groups[slot.group] += [param for param, _ in holder.members]
    places = {id(param): at for at, param in enumerate(fit.job.params)}
    if joins_meshes:
        groups = _across_meshes(groups, view.inner.param_groups, places)
    if "FSDP1" in fit.job.layout.labels and any(
        len(h.members) > 1 for h in view.holders
    ):
        # Flat parameters are ordered by their units, and no other strategy's are.
        groups = [sorted(group, key=lambda p: places[id(p)]) for group in groups]
    prefixes = {f"{model.name}/" for model in fit.job.models}

    def live(param: Param) -> LiveParam:
        names = (param.name, *param.aliases)
        keys = [n[len(p) :] for n in names for p in prefixes if n.startswith(p)]
        step = next((fit.steps[name] for name in names if name in fit.steps), None)
        # Only elementwise state must have the shape of its weight.
        shape = param.shape if view.family else None
        return LiveParam(param.name, keys, shape, param.live.requires_grad, step)

    return [list(map(live, group)) for group in groups]


def _across_meshes(
    groups: list[list[Param]], options: list[dict[str, Any]], places: dict[int, int]
) -> list[list[Param]]:
    """Join the groups that Trainer has cut into one for each device mesh."""
    joined: list[list[Param]] = []
    last, seen = "", set[object]()
    for group, found in zip(groups, map(repr, map(options_of, options)), strict=True):
        meshes = {getattr(param.live, "device_mesh", None) for param in group}
        if found == last and len(meshes) == 1 and meshes.isdisjoint(seen):
            joined[-1] = sorted(joined[-1] + group, key=lambda p: places[id(p)])
            seen |= meshes
        else:
            joined.append(group)
            last, seen = found, meshes
    return joined


def options_in(optimizer: OptimizerState) -> set[str]:
    """Return its groups' options. DeepSpeed's elastic checkpoints have none."""
    found = {str(option) for group in optimizer.groups for option in group.options}
    return found - {"step", _DECOUPLED}


def have_alike_options(ours: set[str], theirs: set[str]) -> bool:
    return not (ours and theirs) or (ours ^ theirs).isdisjoint(_TELLING)


def _is_alike(fit: Fit, view: OptimizerView, saved: OptimizerState) -> bool:
    """Tell by the keys of its state and options whether the class could be this one."""
    theirs, ours = options_in(saved), set(getattr(view.inner, "defaults", {}))
    states = [state for state in saved.state.values() if state]
    keys = {key for state in states for key in state if state[key] is not None}
    if family := view.family:
        is_alike = have_alike_options(ours, theirs) and (
            not states or _is_of(family, keys)
        )
    else:
        is_alike = not theirs or ours - {*_NOT_TELLING} <= theirs
    if saved.groups and not is_alike:
        fit.refuse(
            view.name,
            "Types differ",
            f"{view.name} is a {type_name(view.inner)} here. The saved one keeps "
            f"{format_truncated(sorted(map(str, keys))) or 'no state'}, and has the "
            f"options {format_truncated(sorted(map(str, theirs)))}",
        )
    return is_alike or not saved.groups


def _is_of(family: Family, keys: Collection[str]) -> bool:
    known = {*family.moments, *family.counters}
    return known - OPTIONAL_MOMENTS.keys() <= {*keys} <= known | {"step"}


def _add_state(fit: Fit, name: str, paired: dict[str, SavedParam]) -> None:
    for param, saved in paired.items():
        for key, value in saved.state.items():
            tensor: Any = NumberRef(value) if type(value) in (int, float) else value
            if type(value) is int and 0 <= value < 1 << 63:
                tensor = NumberRef(value, "int64")
            if isinstance(tensor, TensorRef):
                kind: Kind = "moment" if tensor.shape else "counter"
                fit.listing.add_tensor(
                    state_name(name, param, key), tensor, kind, ties=False
                )


def _compare_decay(fit: Fit, view: OptimizerView, saved: OptimizerState) -> None:
    ours = getattr(view.inner, "defaults", {}).get(_DECOUPLED)
    ours = getattr(view.inner, "adam_w_mode", ours)  # DeepSpeed's name for it
    decaying = (g.options for g in saved.groups if g.options.get("weight_decay"))
    if ours is not None and any(o.get(_DECOUPLED, ours) != ours for o in decaying):
        then, now = ("Adam", "AdamW") if ours else ("AdamW", "Adam")
        fit.notes.append(
            f"The saved {view.name} decayed weights as {then} does, and this one does "
            f"as {now}, which holds from here on."
        )
