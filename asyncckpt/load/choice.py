"""Chooses the checkpoint that a call asks for."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    format_truncated,
)
from asyncckpt.format.best import Best, ranked
from asyncckpt.format.names import Attempt
from asyncckpt.format.renames import Renames
from asyncckpt.format.values import decode_metadata
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.foreign import ForeignSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.recognise import foreign_names, open_file, open_foreign
from asyncckpt.log import logger
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import (
    Commit,
    all_commits,
    last_finite_hint,
    newest_first,
    pruning_hint,
)

_OUR_FOLDER = "async-checkpoints"


@dataclass(frozen=True)
class LoadRequest:
    """The arguments of ``load``, checked. Ranks compare its text."""

    location: Location
    is_own_run: bool
    step: int | None
    best: Best | None
    only: list[str] | None
    strict: bool
    storage: Storage | None  # the one that a given Checkpoint was opened with
    renames: Renames  # which may differ from rank to rank

    @property
    def falls_back(self) -> bool:
        """Whether an older checkpoint may stand in for a damaged one."""
        return self.step is None and not self.best

    def __str__(self) -> str:
        arguments = [str(each) for each in (self.best, self.step) if each is not None]
        arguments += [] if self.only is None else [f"only={sorted(self.only)}"]
        arguments += [] if self.strict else ["strict=False"]
        return f"load({', '.join(arguments)}) from {self.location}"


def candidates(
    storage: Storage, request: LoadRequest, lineage: str | None, damaged: dict[str, str]
) -> Iterator[Commit | ForeignSource]:
    """Yield the checkpoints to try. ``damaged`` says why earlier ones failed."""
    if request.best:
        yield best_of(storage, all_commits(storage), request.best, lineage)
        return
    if request.step is not None:
        yield of_step(storage, request.step)
        return
    newest_lineage = None
    commits = (
        newest(storage, may_be_new=True) if request.is_own_run else _anyones(storage)
    )
    for commit in commits:
        if isinstance(commit, ForeignSource):
            yield commit
            return
        newest_lineage = newest_lineage or commit.lineage
        if commit.lineage not in (None, newest_lineage):
            # Taking it would resume another job, and then prune that job's saves.
            raise DamagedCheckpointError(
                "Nothing was loaded. The newest checkpoint is damaged, and the one to "
                f"fall back to, {storage.location / commit.folder.name}, is another "
                "job's. If you want it, pass that path to load.\n"
                + format_truncated(damaged.values(), 5, "\n")
            )
        yield commit


def summary(commit: Commit | ForeignSource, storage: Storage) -> tuple[str, str, str]:
    """Return its folder in ``storage``, the name it was saved under, and any damage."""
    if isinstance(commit, ForeignSource):
        path = (commit.storage.location / commit.folder.name).path
        name = path.removeprefix(storage.location.path).lstrip("/")
        return name, commit.manifest.folder, ""
    if isinstance(commit.found, DamagedCheckpointError):
        return commit.folder.name, "", str(commit.found)
    return commit.folder.name, commit.manifest.folder, ""


def open_source(storage: Storage, step: int | None) -> CheckpointSource:
    """Open the newest checkpoint, or that of ``step``, whoever wrote it."""
    found = next(_anyones(storage, step))
    if isinstance(found, ForeignSource):
        return found
    return Reader(storage, found.folder, found.manifest)


def _anyones(
    storage: Storage, step: int | None = None
) -> Iterator[Commit | ForeignSource]:
    """Yield our commits, newest first. Only if there is none, another tool's."""
    if file := open_file(storage, step):
        yield file
        return
    commits = newest_first(storage)
    if first := next(commits, None):
        yield from (first,) if step is None else (of_step(storage, step),)
        yield from commits if step is None else ()
        return
    # The job has moved on to a run of ours, so the other tool's checkpoints are stale.
    runs = (storage.at(storage.location / name) for name in _our_runs(storage))
    is_stale = any(next(newest_first(run), None) for run in runs)
    if is_stale or not (source := open_foreign(storage, step)):
        raise none_in(storage)
    yield source


def newest(storage: Storage, *, may_be_new: bool = False) -> Iterator[Commit]:
    """Yield commits, newest first. Only a run that ``may_be_new`` may have none."""
    commits = newest_first(storage)
    if first := next(commits, None):
        yield first
        yield from commits
    elif not may_be_new:
        raise none_in(storage)
    elif hint := _other_tools_hint(storage):
        logger.warning("Nothing was loaded from %s.%s", storage.location, hint)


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
        f"{format_truncated(reversed(steps), 12)}."
    )


def best_of(
    storage: Storage, commits: list[Commit], best: Best, lineage: str | None
) -> Commit:
    """Return this job's best checkpoint, or if it has none, the latest job's."""
    if not commits:
        raise none_in(storage)
    if lineage not in {commit.lineage for commit in commits}:
        lineage = commits[-1].lineage
    # An unreadable manifest raises: it may have been the best.
    ours = [commit for commit in commits if commit.lineage == lineage]
    if scored := ranked(best, ours, lambda c: decode_metadata(c.manifest.metadata)):
        # A loss is taken before the update that ruins the weights, so it can look fine.
        return next((c for c in scored if c.manifest.finite is not False), scored[0])
    raise CheckpointNotFoundError(
        f"No checkpoint of this job in {storage.location} has a number for "
        f"{best.metric!r}. Pass it as save(step, metadata={{{best.metric!r}: ...}})."
    )


def non_finite_note(storage: Storage, commit: Commit, run: Storage) -> str:
    """Say that ``commit`` has non-finite weights, and which checkpoint to take instead.

    Beside a checkpoint that was given by its path, only the job's ``run`` is searched.
    """
    manifest = commit.manifest
    text = f"Step {manifest.step} has non-finite weights: some are NaN or infinite."
    if not commit.folder.name:
        if storage.location.parent != run.location:
            return f"{text} `asyncckpt ls` on its run shows the last finite checkpoint."
        storage = run
    return f"{text} {last_finite_hint(storage, manifest.lineage)}"


def none_in(storage: Storage) -> CheckpointNotFoundError:
    text = (
        f"{storage.location} holds no committed checkpoint. Give the path of a run, "
        "or of one step-... folder in it."
    )
    if storage.location.is_local and not os.path.exists(storage.location.path):
        text += " There is nothing at that path."
    if Attempt.parse(storage.location.name):
        text += f" {pruning_hint()}"
    for name in _our_runs(storage):
        text += f" Did you mean {storage.location / name}?"
    if storage.location.name.isdecimal():
        text += " If you meant a step, pass it as an int."
    return CheckpointNotFoundError(text + _other_tools_hint(storage))


def _our_runs(storage: Storage) -> list[str]:
    folders = (entry.name for entry in storage.list() if entry.is_folder)
    return [name for name in folders if name.endswith(_OUR_FOLDER)]


def _other_tools_hint(storage: Storage) -> str:
    if not (names := foreign_names(storage)):
        return ""
    if names == [""]:
        return (
            " It is another tool's checkpoint. To go on from there, give the run a "
            "folder of its own, and pass this path to load."
        )
    return (
        f" It holds {format_truncated(names, 3)}, which another tool seems to have "
        "saved. To go on from there, pass the path of one to load."
    )
