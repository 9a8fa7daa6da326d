"""Plans the load of the data position."""

from __future__ import annotations

from typing import Any

from asyncckpt.state.data import stateful_loaders
from asyncckpt.state.data.positions import NO_POSITION
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.objects import plan_values


def plan_data(context: Context, name: str) -> None:
    job, positions = context.job, context.job.positions
    has_own = any(
        stateful_loaders.is_loader(member.obj) for member in job.objects.values()
    )

    def prepare(state: Any) -> Step:
        positions.check(state)
        is_lost = not (state or has_own) and context.saved.manifest.step > 0

        def apply() -> None:
            context.notes += positions.restore(state, same_world=context.same_ranks)
            if is_lost and job.prepared_loaders:
                context.notes.append(NO_POSITION)
            elif is_lost and not positions.has_loader:
                positions.is_missing = True  # The job may have no loader at all.

        return apply

    plan_values(context, name, prepare)
