"""Finds a run's best checkpoint without a job, by the rule that the run records."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from asyncckpt.errors import CheckpointNotFoundError, UsageError, format_truncated
from asyncckpt.format import trees
from asyncckpt.format.best import Best, ranked, score
from asyncckpt.format.manifest import Manifest
from asyncckpt.format.stored_values import stored_values
from asyncckpt.format.values import decode_metadata
from asyncckpt.load.choice import best_of, open_source
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.foreign import ForeignSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.log import logger
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Commit, all_commits

# The objects in which our Trainer mixin, and a plain Trainer, keep their progress.
_MIXIN, _TRAINER = "trainer", "trainer_state"
_MIXIN_TYPE = "Progress"  # A program's own object may be a "trainer" too.
_NUMBERED = re.compile(r".*checkpoint-([0-9]{1,18})/?", re.DOTALL)


def open_best(storage: Storage, rule: Best | None = None) -> CheckpointSource:
    """Open the best of the latest job's checkpoints. By default, as that job ranked."""
    newest = open_source(storage, None)
    if newest.place == storage.location:
        raise UsageError(
            f"{storage.location} is one checkpoint. To get the best of a run, give the "
            "run's folder."
        )
    if isinstance(newest, ForeignSource):
        return _trainers_best(storage, newest, rule)
    commits, lineage = all_commits(storage), newest.manifest.lineage
    if not rule and (step := _mixins_best_step(newest)) is not None:
        # The mixin marks the save, since a rolled-back one may have a better metric.
        with suppress(CheckpointNotFoundError):
            marked = Best(f"best_at_step_{step}", "max")
            return _open(storage, best_of(storage, commits, marked, lineage))
        raise CheckpointNotFoundError(
            f"Trainer's best checkpoint, of step {step}, is not among the latest "
            f"job's in {storage.location}. Each copy counts as a job of its own. "
            "Choose a step from `asyncckpt ls`."
        )
    rule = rule or _recorded_rule(storage, commits, newest.manifest)
    best = _open(storage, best_of(storage, commits, rule, lineage))
    _warn_of_better(storage, commits, rule, best.manifest)
    return best


def _warn_of_better(
    storage: Storage, commits: list[Commit], rule: Best, best: Manifest
) -> None:
    """In a folder of copies, the latest job has only one checkpoint to choose from."""
    found = (commit.found for commit in commits)
    sound = (each for each in found if isinstance(each, Manifest))
    finite = [best, *(each for each in sound if each.finite is not False)]
    first = ranked(rule, finite, lambda each: decode_metadata(each.metadata))[0]
    if first.lineage != best.lineage:
        logger.warning(
            "Step %d is the latest job's best in %s. Step %d has a better %s, but is "
            "another job's, or a copy. To take it, ask for that step.",
            *(best.step, storage.location, first.step, rule.metric),
        )


def _open(storage: Storage, commit: Commit) -> Reader:
    return Reader(storage, commit.folder, commit.manifest)


def _mixins_best_step(newest: CheckpointSource) -> int | None:
    progress = newest.manifest.components.get(_MIXIN)
    is_mixins = progress and progress.type == _MIXIN_TYPE
    return _value(newest, _MIXIN, "best", "step") if is_mixins else None


def _recorded_rule(storage: Storage, commits: list[Commit], newest: Manifest) -> Best:
    """Return the ``keep_best`` of the lineage's latest save that had one."""
    for commit in reversed(commits):
        if commit.lineage == newest.lineage and (rule := commit.manifest.keep_best):
            return Best(*rule)
    metadata = decode_metadata(newest.metadata)
    keys = (key for key in metadata if isinstance(key, str))
    numbers = [repr(key) for key in keys if score(Best(key), metadata) is not None]
    raise CheckpointNotFoundError(
        f"{storage.location} does not record which checkpoint is best. That takes "
        "Trainer's metric_for_best_model, or keep_best in a version after 0.1.0. "
        "A best from before a move to asyncckpt is still in its checkpoint-N folder. "
        "Give that path, or choose a step from `asyncckpt ls`"
        + (
            f", or rank by one of {format_truncated(numbers)} with "
            "open_checkpoint(path, Best(metric, mode))."
            if numbers
            else "."
        )
    )


def _trainers_best(
    storage: Storage, newest: ForeignSource, rule: Best | None
) -> CheckpointSource:
    folder = _value(newest, _TRAINER, "best_model_checkpoint")
    if rule or not (match := _NUMBERED.fullmatch(str(folder))):
        raise CheckpointNotFoundError(
            f"Another tool saved the checkpoints in {storage.location}. Of those, only "
            "the best that a Trainer has recorded can be asked for, as 'best'. Give a "
            "step, or the path of one."
        )
    return open_source(storage, int(match[1]))  # The run may have moved since.


def _value(source: CheckpointSource, component: str, *keys: str) -> Any:
    """Return an entry of an object's state, still encoded, or None."""
    if component not in source.manifest.components:
        return None
    with source.naming_damage():
        parts = stored_values(source.without_rng, component, [0])
        node = next((part.value for part in parts), None)
        for key in keys:
            node = trees.children(node).get(key)
    return node
