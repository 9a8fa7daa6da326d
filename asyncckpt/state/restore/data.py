"""Plans the load of the data position."""

from __future__ import annotations

from typing import Any

from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.objects import plan_values


def plan_data(context: Context, name: str) -> None:
    positions = context.job.positions

    def prepare(state: Any) -> Step:
        positions.check(state)
        if not state:
            context.notes.append(
                "No data position was restored, since the saved run did not read its "
                "loader through batches() on the checkpointer that saved."
            )
        return lambda: context.notes.extend(
            positions.restore(state, same_world=context.same_ranks)
        )

    plan_values(context, name, prepare)
