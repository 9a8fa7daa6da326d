"""Plans the load of an optimizer: its groups' options, and its state by either path."""

from __future__ import annotations

from functools import partial
from typing import Any

from asyncckpt import strategies
from asyncckpt.errors import format_truncated
from asyncckpt.format import values
from asyncckpt.state.optimizer_code import has_loading_hooks
from asyncckpt.state.restore import opaque
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.elementwise import Elementwise
from asyncckpt.state.restore.groups import Groups, OptionSetter
from asyncckpt.state.restore.models import MISSING, UNEXPECTED
from asyncckpt.state.restore.optimizer_parts import join_optimizer, names_of
from asyncckpt.state.restore.settings import compare_options
from asyncckpt.strategies.optimizers import (
    Family,
    OptimizerView,
    tensor_options,
    type_name,
)


def plan_optimizer(context: Context, view: OptimizerView) -> None:
    name, joined = view.name, join_optimizer(context, view)
    if joined is None:
        context.misfits[MISSING].append(name)
        return
    saved, live_type = joined.value, type_name(view.inner)
    saved_type = " and a ".join(dict.fromkeys(joined.types))
    same_class = saved_type == live_type
    family = view.family if saved.family else None
    # Another tool records no class, so its state was told by its form.
    is_untyped = context.saved.manifest.is_imported
    is_alike = (
        family.name == saved.family
        if family
        else (same_class or is_untyped) and not saved.family
    )
    if joined.is_mixed or not is_alike:
        context.misfits["Types differ"].append(
            f"{name} is a {saved_type} in the checkpoint, a {live_type} here"
        )
        return
    if not (same_class or is_untyped):
        context.notes.append(
            f"The state of a {saved_type} was given to {name}, a {live_type}."
        )
    groups = Groups(context, view, joined)
    _compare_params(context, name, view, groups, family)
    if not family and not opaque.fits(context, view, joined):
        return
    tensors = joined.tensors.plan()
    if tensors is None:
        return
    state = family and Elementwise(context, name, view, family, groups, same_class)

    launch = groups.for_each(joined.launch)
    # If it was built alike, an option that is a float here and a tensor there changed
    # during the run.
    is_built_otherwise = (
        saved.tensor_options != tensor_options(view.inner)
        or not same_class
        or groups.is_regrouped
    )

    def prepare() -> Step:
        decoded = [values.decode(group.options, tensors) for group in saved.groups]
        options = groups.options(decoded, same_class)
        setter = OptionSetter(context, name, is_built_otherwise)
        if state:
            added = values.decode(saved.added, tensors) or {}
            load = partial(_load_known, view, state.prepare(), added, options, setter)
        else:
            own = values.decode(saved.state_dict, tensors)
            edited = own[""].get("groups")
            handed = groups.options(edited, same_class) if edited else options
            load = partial(opaque.load, view, own, options, handed, setter)

        def apply() -> None:
            load()
            strategies.of(view.inner).finish_load(view.inner)
            if view.after_load:
                view.after_load()
            compare_options(context, view, launch)

        return apply

    context.preparations.append((name, prepare))


def _load_known(
    view: OptimizerView,
    set_state: Step,
    added: dict[str, Any],
    options: list[dict[str, Any]],
    setter: OptionSetter,
) -> None:
    optimizer = view.inner
    set_state()
    if has_loading_hooks(optimizer):
        # They are handed the loaded moments themselves, so no second copy is made.
        state = {
            label: dict(optimizer.state[slot.key])
            for slot, label in zip(view.slots, view.labels(), strict=True)
            if slot.key in optimizer.state
        }
        state[""] = {"rest": {"state": {}, **added}}
        opaque.load(view, state, options, options, setter)
    else:
        optimizer.state.update(added.get("state", {}))
        for group, found in zip(optimizer.param_groups, options, strict=True):
            setter.set(group, found)


def _compare_params(
    context: Context,
    name: str,
    view: OptimizerView,
    groups: Groups,
    family: Family | None,
) -> None:
    """Report weights that only one optimizer has. DeepSpeed drops the frozen ones."""
    matched = set()
    for holder in view.holders:
        for param, _ in holder.members:
            matched.update(names_of(context, param))
            saved_name = groups.saved_name(param)
            # A weight that the checkpoint lacks altogether is reported as that.
            known = context.find(param.name) and 0 not in param.shape
            if saved_name is None and known and param.live.requires_grad:
                context.misfits[MISSING].append(f"the state of {name} for {param.name}")
    params = context.job.params
    learning = {p.name for p in params if p.live.requires_grad and 0 not in p.shape}
    left_out = []
    for saved_name in sorted(groups.numbers.keys() - matched):
        keys = family.moments if family else ()
        moments = (context.stored.find_state(name, saved_name, key) for key in keys)
        if any(moment and moment.nbytes for moment in moments):
            context.misfits[UNEXPECTED].append(f"the state of {name} for {saved_name}")
        elif saved_name in learning:
            left_out.append(saved_name)
    if left_out:
        context.notes.append(
            f"The saved {name} also had {format_truncated(left_out)}, which it does "
            "not update here. To go on as the saved run did, call add_param_group "
            "before load."
        )
