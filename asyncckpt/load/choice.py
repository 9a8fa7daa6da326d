"""Which of a run's checkpoints is meant."""

from __future__ import annotations

from collections.abc import Iterator

from asyncckpt.errors import CheckpointNotFoundError, some
from asyncckpt.format.best import Best, ranked
from asyncckpt.format.values import decode_metadata
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Commit, all_commits, newest_first


def newest(storage: Storage) -> Iterator[Commit]:
    """Newest first, and at least one."""
    commits = newest_first(storage)
    first = next(commits, None)
    if first is None:
        raise none_in(storage)
    yield first
    yield from commits


def of_step(storage: Storage, step: int) -> Commit:
    """The latest save of ``step``."""
    for commit in newest_first(storage, step):
        return commit
    commits = all_commits(storage)
    for commit in reversed(commits):
        if commit.step == step:  # in a folder that was renamed to another step
            return commit
    steps = sorted({c.step for c in commits if c.step is not None})
    if not steps:
        raise none_in(storage)
    raise CheckpointNotFoundError(
        f"{storage.location} has no checkpoint of step {step}. It has steps "
        f"{some(reversed(steps), 12)}."
    )


def best_of(storage: Storage, best: Best, lineage: str | None) -> Commit:
    """The best of this job's own. A job that has none takes the latest job's."""
    commits = all_commits(storage)
    if not commits:
        raise none_in(storage)
    if lineage not in {commit.lineage for commit in commits}:
        lineage = commits[-1].lineage
    # An unreadable manifest raises: it may have been the best.
    ours = [commit for commit in commits if commit.lineage == lineage]
    for commit in ranked(best, ours, lambda c: decode_metadata(c.manifest.metadata)):
        return commit
    raise CheckpointNotFoundError(
        f"No checkpoint of this job in {storage.location} has a number for "
        f"{best.metric!r}. Pass it as save(step, metadata={{{best.metric!r}: ...}})."
    )


def none_in(storage: Storage) -> CheckpointNotFoundError:
    text = (
        f"{storage.location} holds no committed checkpoint. Give the path of a run, "
        "or of one step-... folder in it."
    )
    for entry in storage.list():
        if entry.is_folder and entry.name.endswith("async-checkpoints"):
            text += f" Did you mean {storage.location / entry.name}?"
    if storage.location.name.isdecimal():
        text += " If you meant a step, pass it as an int."
    return CheckpointNotFoundError(text)
