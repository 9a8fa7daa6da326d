"""Chooses the checkpoint that a call asks for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    format_truncated,
)
from asyncckpt.format.best import Best, ranked
from asyncckpt.format.renames import Renames
from asyncckpt.format.values import decode_metadata
from asyncckpt.log import logger
from asyncckpt.storage import Entry, Location, Storage
from asyncckpt.storage.catalog import (
    Commit,
    all_commits,
    last_finite_hint,
    newest_first,
)

# The names that accelerate, its examples, Trainer and DeepSpeed give to checkpoints.
_OTHER_TOOLS = re.compile(
    r"(checkpoint[-_]|step_|epoch_|global_step)\d+"
    r"|random_states_0\.pkl|trainer_state\.json"
)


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
) -> Iterator[Commit]:
    """Yield the checkpoints to try. ``damaged`` says why earlier ones failed."""
    if request.best:
        yield best_of(storage, request.best, lineage)
        return
    if request.step is not None:
        yield of_step(storage, request.step)
        return
    newest_lineage = None
    for commit in newest(storage, may_be_new=request.is_own_run):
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


def summary(commit: Commit) -> tuple[str, str, str]:
    """Return its folder, the name that it was saved under, and any damage."""
    if isinstance(commit.found, DamagedCheckpointError):
        return commit.folder.name, "", str(commit.found)
    return commit.folder.name, commit.manifest.folder, ""


def newest(storage: Storage, *, may_be_new: bool = False) -> Iterator[Commit]:
    """Yield commits, newest first. Only a run that ``may_be_new`` may have none."""
    commits = newest_first(storage)
    if first := next(commits, None):
        yield first
        yield from commits
    elif not may_be_new:
        raise none_in(storage)
    elif hint := _other_tools_hint(storage.list()):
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


def best_of(storage: Storage, best: Best, lineage: str | None) -> Commit:
    """Return this job's best checkpoint, or if it has none, the latest job's."""
    commits = all_commits(storage)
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
    entries = storage.list()
    for entry in entries:
        if entry.is_folder and entry.name.endswith("async-checkpoints"):
            text += f" Did you mean {storage.location / entry.name}?"
    if storage.location.name.isdecimal():
        text += " If you meant a step, pass it as an int."
    return CheckpointNotFoundError(text + _other_tools_hint(entries))


def _other_tools_hint(entries: list[Entry]) -> str:
    names = [entry.name for entry in entries if _OTHER_TOOLS.fullmatch(entry.name)]
    if not names:
        return ""
    return (
        f" It holds {format_truncated(names, 3)}, which another tool seems to have "
        "saved. Only that tool can load it: docs/migration.md shows how to move a job "
        "over."
    )
