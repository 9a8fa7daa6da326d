"""Says which components can be exported, and describes them for that."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from asyncckpt.format import description
from asyncckpt.state.describe import describe
from asyncckpt.state.job import Job


def describe_job(job: Job) -> dict[str, dict[str, Any]]:
    """Return what an export needs, by component. Only the first call is slow.

    Every rank describes its own part, since it cannot know what the others hold.
    """
    found = defaultdict(list)
    for view in job.models:
        found[view.name].append(
            describe(view.root, view.name, view.weights + view.buffers)
        )
    return {name: description.merge(parts) for name, parts in found.items()}
