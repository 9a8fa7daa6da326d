"""Plans the load of an optimizer: its groups' options, and its state by either path."""

from __future__ import annotations

import msgspec

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format import values
from asyncckpt.state import zero
from asyncckpt.state.optimizers import (
    Family,
    OptimizerView,
    SavedOptimizer,
    state_name,
    type_name,
)
from asyncckpt.state.restore import opaque
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.elementwise import Elementwise
from asyncckpt.state.restore.groups import Groups, set_options
from asyncckpt.state.restore.models import MISSING, UNEXPECTED


def plan_optimizer(context: Context, name: str) -> None:
    view, packed = context.job.optimizers[name], context.packed(name)
    if packed is None:
        context.misfits[MISSING].append(name)
        return
    try:
        saved = msgspec.convert(packed.value, SavedOptimizer)
    except msgspec.ValidationError as error:
        raise DamagedCheckpointError(
            f"the state of {name} is malformed: {error}"
        ) from None
    saved_type, live_type = (
        context.saved.manifest.components[name].type,
        type_name(view.inner),
    )
    same_class = saved_type == live_type
    family = view.family if saved.family else None
    if not (family.name == saved.family if family else same_class and not saved.family):
        context.misfits["Types differ"].append(
            f"{name} is a {saved_type} in the checkpoint, a {live_type} here"
        )
        return
    if not same_class:
        context.notes.append(
            f"The state of a {saved_type} was given to {name}, a {live_type}."
        )
    groups = Groups(context, name, view, saved.groups)
    _compare_params(context, name, view, groups, family)
    if not family and not opaque.fits(context, name, view, saved):
        return
    tensors = context.tensors_of(packed)
    if tensors is None:
        return
    state = family and Elementwise(context, name, view, family, groups, same_class)

    def prepare() -> Step:
        decoded = [values.decode(group.options, tensors) for group in saved.groups]
        options = groups.options(decoded, same_class)
        if state:
            set_state = state.prepare()
        else:
            set_state = opaque.prepare(
                view, values.decode(saved.state_dict, tensors), options
            )

        def apply() -> None:
            set_state()
            for group, found in zip(view.inner.param_groups, options, strict=True):
                set_options(group, found)
            zero.wind_forward(view.inner)
            if view.after_load:
                view.after_load()

        return apply

    context.preparations.append((name, prepare))


def _compare_params(
    context: Context,
    name: str,
    view: OptimizerView,
    groups: Groups,
    family: Family | None,
) -> None:
    """Frozen weights do not count: DeepSpeed drops them from the groups."""
    matched = set()
    for holder in view.holders:
        for param, _ in holder.members:
            matched.add(saved_name := groups.saved_name(param))
            # A weight that the checkpoint lacks altogether is reported as that.
            known = context.find(param.name) and 0 not in param.shape
            if saved_name is None and known and param.live.requires_grad:
                context.misfits[MISSING].append(f"the state of {name} for {param.name}")
    for saved_name in sorted(groups.numbers.keys() - matched):
        keys = family.moments if family else ()
        if any(context.find(state_name(name, saved_name, key)) for key in keys):
            context.misfits[UNEXPECTED].append(f"the state of {name} for {saved_name}")
