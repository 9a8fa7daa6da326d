"""Plans the load of schedulers, scalers, counters, users' objects and the RNG."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from asyncckpt.format import values
from asyncckpt.state import rng, zero
from asyncckpt.state.restore.context import Context, Step, tensors_in
from asyncckpt.state.restore.groups import regroup_scheduler
from asyncckpt.state.restore.models import MISSING


def plan_object(context: Context, name: str) -> None:
    member, saved = context.job.objects[name], context.saved.manifest.components[name]
    obj, live_type = member.obj, type(member.obj).__name__
    if saved.type != live_type:
        change = f"{name} is a {saved.type} in the checkpoint, a {live_type} here"
        others = (type(other.obj).__name__ for other in context.job.objects.values())
        if member.kind == "scheduler":
            context.misfits["Types differ"].append(change)
            return
        if member.kind == "object" and saved.type in others:
            context.misfits["Registered in another order"].append(change)
            return
        if member.kind == "object":  # its class may have been renamed
            context.notes.append(f"{change}. It was given that state.")
    if member.pace != saved.pace:
        context.notes.append(
            f"{name} took {saved.pace} steps for each update and now takes "
            f"{member.pace}, since accelerate steps it once for each process. The "
            "learning rate goes on from where it was, but its curve bends here."
        )

    def prepare(state: Any) -> Step:
        if member.kind == "scheduler":
            if regrouped := context.regrouped.get(id(_innermost_optimizer(obj))):
                regroup_scheduler(state, *regrouped)
            return partial(_load_scheduler, obj, state)
        if member.kind == "scaler" and obj.is_enabled() and not state:
            context.notes.append(
                f"{name} was off in the saved run, so it starts afresh."
            )
            return lambda: None
        return partial(obj.load_state_dict, state)

    plan_values(context, name, prepare, obj)


def plan_rng(context: Context, name: str) -> None:
    device, layout = context.job.device, context.job.layout

    def prepare(state: Any) -> Step:
        rng.check(state)
        if context.same_ranks:
            return lambda: context.notes.extend(rng.restore(state, device))
        context.notes.append(
            f"The RNG state of the {context.saved.manifest.world_size} saved ranks "
            "does not carry over to this layout, so each rank's was derived afresh. "
            "Buffers, schedulers and registered objects are rank 0's."
        )
        return partial(rng.derive, state, min(layout.twins or [layout.rank]), device)

    plan_values(context, name, prepare)


def plan_values(
    context: Context, name: str, prepare: Callable[[Any], Step], obj: Any = None
) -> None:
    packed = context.packed(name)
    if packed is None:
        context.misfits[MISSING].append(name)
        return
    moved = context.saved.manifest.strategy != context.job.strategy
    templates = None
    # Only the live object knows how its own DTensors lie now.
    if obj is not None and any(moved or tensor.spread for tensor in packed.tensors):
        templates = tensors_in(obj.state_dict(), name)
    if (tensors := context.tensors_of(packed, templates)) is not None:
        context.preparations.append(
            (name, lambda: prepare(values.decode(packed.value, tensors)))
        )


def _load_scheduler(scheduler: Any, state: Any) -> None:
    scheduler.load_state_dict(state)
    if "_last_lr" not in state:
        zero.recall_rates(scheduler)


def _innermost_optimizer(obj: Any) -> Any:
    while (inner := getattr(obj, "optimizer", obj)) is not obj:
        obj = inner
    return obj
