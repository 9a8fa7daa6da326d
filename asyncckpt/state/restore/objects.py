"""Plans the load of schedulers, scalers, counters, users' objects and the RNG."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import UNSET

from asyncckpt import rng, strategies
from asyncckpt.data import stateful_loaders
from asyncckpt.data.positions import NO_POSITION
from asyncckpt.format import values
from asyncckpt.state.launch import Candidates, is_scheduler
from asyncckpt.state.restore.composites import drop_derived
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.groups import regroup_scheduler
from asyncckpt.state.restore.models import MISSING
from asyncckpt.state.restore.settings import compare_scheduler, saved_launch
from asyncckpt.state.restore.stateful import StatefulLoad
from asyncckpt.state.restore.stored import SavedPart
from asyncckpt.state.restore.tensors import TensorList
from asyncckpt.state.sources import Member
from asyncckpt.strategies.base import Engine


def is_opaque(member: Member) -> bool:
    """Whether it is an object of the program's own, which may hold any tensors."""
    # A loader's state_dict would start its workers.
    return member.kind == "object" and not stateful_loaders.is_loader(member.obj)


def plan_stateful(
    context: Context, load: StatefulLoad, shared: set[int | None]
) -> None:
    name, obj = load.member.name, load.member.obj
    if _is_of_saved_type(context, load.member) and (planned := load.plan(shared)):

        def prepare() -> Step:
            context.notes += stateful_loaders.lost_in(obj)
            state = values.decode(*planned)
            if not is_scheduler(obj):
                return partial(obj.load_state_dict, state)
            launch = saved_launch(name, load.best_part.packed)
            return partial(_load_scheduler, context, load.member, state, launch)

        context.preparations.append((name, prepare))
        context.preparations.append(
            (name, lambda: partial(drop_derived, load.wrappers))
        )


def plan_object(context: Context, member: Member) -> None:
    name = member.name
    parts = context.stored.candidates(name, member.part)
    if not _is_of_saved_type(context, member):
        return
    if not parts:
        context.misfits[MISSING].append(name)
    elif member.kind == "scheduler":
        _plan_scheduler(context, member, parts[0])
    else:
        _plan_values(
            context, name, parts[0], partial(_prepare, context, member, parts[0])
        )


def _prepare(context: Context, member: Member, part: SavedPart, state: Any) -> Step:
    obj, details = member.obj, part.packed.details
    if member.kind == "scaler" and obj.is_enabled() and not state:
        context.notes.append(
            f"{member.name} was off in the saved run, so it starts afresh."
        )
        return lambda: None
    if stateful_loaders.is_loader(obj):
        shape, world = (
            None if details is UNSET else details,
            context.saved.manifest.world_size,
        )
        return lambda: context.notes.extend(
            stateful_loaders.load(obj, state, shape, world)
        )
    return partial(obj.load_state_dict, state)


def _is_of_saved_type(context: Context, member: Member) -> bool:
    name, live_type = member.name, type(member.obj).__name__
    saved, parts = (
        context.saved.manifest.components[name],
        context.stored.candidates(name, member.part),
    )
    types = [saved.type if p.packed.type is UNSET else p.packed.type for p in parts]
    if live_type not in (types or [saved.type]):
        change = f"{name} is a {saved.type} in the checkpoint, a {live_type} here"
        others = (type(o.obj).__name__ for o in context.job.objects if o.name != name)
        if member.kind == "scheduler":
            context.misfits["Types differ"].append(change)
            return False
        if member.kind == "object" and saved.type in others:
            context.misfits["Registered in another order"].append(change)
            return False
        if member.kind == "object":  # its class may have been renamed
            context.notes.append(f"{change}. It was given that state.")
    if member.pace != saved.pace:
        context.notes.append(
            f"{name} took {saved.pace} steps for each update and now takes "
            f"{member.pace}, since accelerate steps it once for each process. The "
            "learning rate goes on from where it was, but its curve bends here."
        )
    return True


def _plan_scheduler(context: Context, member: Member, default: SavedPart) -> None:
    """Each group's rates come from the scheduler of the optimizer that had it."""
    name, view = member.name, context.job.optimizer_of(member.obj)
    groups = context.group_sources.get(id(view.inner), []) if view else []
    parts = [_scheduler_of(context, member, group.part) or default for group in groups]
    first = parts[0] if parts else default
    saved_type, live_type = first.packed.type, type(member.obj).__name__
    if saved_type not in (UNSET, live_type):
        context.misfits["Types differ"].append(
            f"{name} is a {saved_type} in the checkpoint, a {live_type} here"
        )
        return
    tensors = TensorList(context)
    nodes = {part: tensors.adopt(part, part.packed.value) for part in (first, *parts)}
    if (planned := tensors.plan()) is None:
        return

    def prepare() -> Step:
        states = {part: values.decode(node, planned) for part, node in nodes.items()}
        if groups:
            pairs = zip(parts, groups, strict=True)
            regroup_scheduler(
                states[first], [(states[p], g.number, g.total) for p, g in pairs]
            )
        launch = saved_launch(name, first.packed)
        return partial(_load_scheduler, context, member, states[first], launch)

    context.preparations.append((name, prepare))


def _scheduler_of(
    context: Context, member: Member, optimizer: SavedPart
) -> SavedPart | None:
    """Return the saved part of ``member`` that set the rates of ``optimizer``."""
    parts = context.stored.parts(member.name, optimizer.rank)
    linked = [
        part for part in parts if part.packed.optimizer == optimizer.number
    ] or parts
    # One optimizer may have had several, which differ in their class or their place.
    live_type = type(member.obj).__name__
    return min(
        linked,
        key=lambda p: (
            p.packed.type not in (UNSET, live_type),
            p.number != member.part,
        ),
        default=None,
    )


def plan_engine_counters(context: Context) -> None:
    """Give a DeepSpeed engine the optimizer's count, if the saved run had no engine."""
    job, manifest = context.job, context.saved.manifest
    for member in job.objects:
        if not member.engine or (name := member.name) in manifest.components:
            continue
        counts = [
            context.fresh(stored)
            for tensor in manifest.tensors
            if tensor.kind == "counter"
            and tensor.name.endswith("/step")
            and not tensor.shape
            and (stored := context.find(tensor.name))
        ]
        if counts:
            prepare = partial(_prepare_count, member.engine, counts)
            context.preparations.append((name, prepare))
        elif job.optimizers and not manifest.is_imported:  # which notes what it lacks
            context.notes.append(
                "The saved run had no DeepSpeed engine, and its optimizer counts no "
                "steps, so engine.global_steps is unchanged. Set it if you rely on it."
            )


def _prepare_count(engine: Engine, counts: list[Any]) -> Step:
    return partial(engine.set_updates, int(max(count.item() for count in counts)))


def plan_rng(context: Context, name: str) -> None:
    device, layout = context.job.device, context.job.layout

    whose = (
        "those of each stage's first rank"
        if context.saved.manifest.homes
        else "rank 0's"
    )

    def prepare(state: Any) -> Step:
        rng.check(state)
        if context.same_ranks:
            return lambda: context.notes.extend(rng.restore(state, device))
        context.notes.append(
            f"The RNG state of the {context.saved.manifest.world_size} saved ranks "
            "does not carry over to this layout, so each rank's was derived afresh. "
            f"Buffers, schedulers and registered objects are {whose}."
        )
        return partial(rng.derive, state, min(layout.twins or [layout.rank]), device)

    _plan_of_rank(context, name, layout.rank if context.same_ranks else 0, prepare)


def _plan_of_rank(
    context: Context, name: str, rank: int, prepare: Callable[[Any], Step]
) -> None:
    if parts := context.stored.parts(name, rank):
        _plan_values(context, name, parts[0], prepare)
    else:
        context.misfits[MISSING].append(name)


def _plan_values(
    context: Context, name: str, part: SavedPart, prepare: Callable[[Any], Step]
) -> None:
    if (tensors := TensorList(context, part).plan()) is not None:
        context.preparations.append(
            (name, lambda: prepare(values.decode(part.packed.value, tensors)))
        )


def _load_scheduler(
    context: Context, member: Member, state: Any, launch: list[Candidates]
) -> None:
    member.obj.load_state_dict(state)
    strategies.of(member.obj).finish_load(member.obj, state)
    compare_scheduler(context, member, launch)


def plan_data(context: Context, name: str) -> None:
    job, positions = context.job, context.job.positions
    has_own = any(stateful_loaders.is_loader(member.obj) for member in job.objects)
    # A rank that has become another stage may have had no loader.
    is_own = context.same_ranks and not context.stored.is_resplit

    def prepare(state: Any) -> Step:
        positions.check(state)
        is_lost = not (state or has_own) and context.saved.manifest.step > 0

        def apply() -> None:
            context.notes += positions.restore(state, same_world=is_own)
            if is_lost and job.prepared_loaders:
                context.notes.append(NO_POSITION)
            elif is_lost and not positions.has_loader:
                positions.is_missing = True  # The job may have no loader at all.

        return apply

    _plan_of_rank(context, name, job.layout.rank if is_own else 0, prepare)
