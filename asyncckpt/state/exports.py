"""Says which components can be exported, and describes them for that."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from typing import Any

from torch.optim.swa_utils import AveragedModel

from asyncckpt.format import description
from asyncckpt.state.describe import describe
from asyncckpt.state.describe_average import (
    AveragedCandidate,
    describe_average,
    is_average,
)
from asyncckpt.state.describe_wrapped import describe_wrapped, wrapped_models
from asyncckpt.state.held import Held
from asyncckpt.state.job import Job
from asyncckpt.state.models import ModelView
from asyncckpt.strategies.layout import Param


def describe_job(job: Job) -> dict[str, dict[str, Any]]:
    """Return what an export needs, by component. Only the first call is slow.

    Every rank describes its own part, since it cannot know what the others hold.
    """
    found = defaultdict(list)
    for view in job.models:
        found[view.name].append(
            describe(view.root, view.name, view.weights + view.buffers)
        )
    wrapped = _wrapped(job)
    for view in wrapped:
        found[view.name].append(describe_wrapped(view))
    if averages := [member for member in job.objects if is_average(member.obj)]:
        models = _candidates(job, job.models + wrapped)
        for member in averages:
            found[member.name].append(describe_average(member.obj, models))
    return {name: description.merge(parts) for name, parts in found.items()}


def _wrapped(job: Job) -> list[ModelView]:
    """Return the models that the job has only inside other objects."""
    own, views = {id(view.root) for view in job.models}, []
    for member in job.objects:
        if member.kind == "object" and not is_average(member.obj):
            modules = Held(member.obj, job.layout).modules
            # Such as for a lazy weight. No save may fail here.
            with suppress(Exception):
                views += wrapped_models(member.name, modules, own)
    return views


def _candidates(job: Job, views: list[ModelView]) -> dict[str, AveragedCandidate]:
    holders = (holder for view in job.optimizers for holder in view.holders)
    stepped = {id(param.live) for holder in holders for param, _ in holder.members}
    weights: dict[str, list[Param]] = defaultdict(list)
    for view in views:
        if not isinstance(view.root, AveragedModel):
            weights[view.name] += view.weights
    return {
        name: AveragedCandidate(
            params, any(id(param.live) in stepped for param in params)
        )
        for name, params in weights.items()
    }
