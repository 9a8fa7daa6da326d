"""Says when a saved hyperparameter has replaced one that this launch set differently.

The saved run's launch then counts as this one's. So the note comes again for as long
as a launch asks for a value that it does not get.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from asyncckpt import strategies
from asyncckpt.errors import format_truncated
from asyncckpt.format import values
from asyncckpt.state.launch import Candidates, plain, scheduler_settings
from asyncckpt.state.packing import Packed
from asyncckpt.state.restore.context import Context
from asyncckpt.state.sources import Member
from asyncckpt.strategies.optimizers import OptimizerView

# A scheduler sets these from other entries of the group, which are compared instead.
_SCHEDULED = {"lr": "initial_lr", "momentum": "max_momentum", "betas": "max_momentum"}


def saved_launch(name: str, packed: Packed) -> list[Candidates]:
    if packed.details is msgspec.UNSET:
        return []
    what = f"the settings of {name} are"
    return values.convert(packed.details, list[Candidates], what)


def compare_options(
    context: Context, view: OptimizerView, theirs: list[Candidates]
) -> None:
    """After the load, note each replaced option. ``theirs`` is by live group."""
    name, optimizer = view.name, view.inner
    launch, changed = context.job.launch.of_optimizer(optimizer), defaultdict(list)
    groups = zip(optimizer.param_groups, launch, theirs, strict=False)
    # Some schedulers take the rates from their own arguments, which are compared below.
    objects = (member.obj for member in context.job.objects)
    is_dictated = any(strategies.of(obj).overrides_options(obj) for obj in objects)
    for index, (group, ours, launched) in enumerate(groups):
        loaded = {
            key: plain(group.get(key))
            for key in ours
            if not (key in _SCHEDULED and (is_dictated or _SCHEDULED[key] in ours))
        }
        for key, asked, value in _replaced(ours, loaded, launched):
            changed[key, repr(asked), repr(value)].append(index)
    for (key, asked, value), numbers in changed.items():
        remedy = "set it in the optimizer's param_groups after load"
        if key == "initial_lr":
            key = "lr"
            remedy = (
                "set lr and initial_lr in the optimizer's param_groups, and base_lrs "
                "in the scheduler, after load"
            )
        where = (
            f"group {format_truncated(numbers)} of {name}" if len(launch) > 1 else name
        )
        context.notes.append(_note(key, asked, where, value, remedy))


def compare_scheduler(
    context: Context, member: Member, theirs: list[Candidates]
) -> None:
    """Note each of the scheduler's settings that the load has replaced."""
    name, scheduler = member.name, member.obj
    loaded = scheduler_settings(scheduler)
    for ours in context.job.launch.of_scheduler(scheduler):
        for key, asked, value in _replaced(ours, loaded, theirs[0] if theirs else {}):
            remedy = f"set the scheduler's {key} again after load"
            context.notes.append(_note(key, repr(asked), name, repr(value), remedy))


def _replaced(
    ours: Candidates, loaded: Mapping[str, Any], theirs: Candidates
) -> Iterator[tuple[str, Any, Any]]:
    for key, value in loaded.items():
        launched = theirs.get(key, [value])
        asked = ours.get(key)
        if (
            asked
            and value is not None
            and all(a not in (value, *launched) for a in asked)
        ):
            ours[key] = launched
            yield key, asked[0], value


def _note(key: str, asked: str, where: str, value: str, remedy: str) -> str:
    return (
        f"This launch set {key}={asked} for {where}, and the checkpoint's {value} "
        f"replaced it. To keep {asked}, {remedy}."
    )
