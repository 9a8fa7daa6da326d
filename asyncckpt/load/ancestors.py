"""Finds the checkpoints that training went through on its way to a given one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice, pairwise

from asyncckpt.errors import CheckpointNotFoundError, format_truncated
from asyncckpt.format.manifest import Manifest
from asyncckpt.format.names import Attempt
from asyncckpt.load.choice import open_source
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.log import logger
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Folder, find_folders, gone, read_commit

_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})(\.[A-Za-z]+)?")


def with_ancestors(newest: CheckpointSource, count: int) -> list[CheckpointSource]:
    """Return ``newest`` and those before it, ``count`` in all, newest first."""
    place = newest.place
    found, has_gap = [newest], False
    if count > 1 and place.parent:
        run = newest.storage.at(place.parent)
        find = _ours if isinstance(newest, Reader) else _numbered
        found, has_gap = find(run, place.name, newest, count)
    steps = format_truncated(source.manifest.step for source in found)
    if len(found) < count:
        raise CheckpointNotFoundError(
            f"The last {count} checkpoints were asked for, but of the training that "
            f"led to {place}, there are only {len(found)}: step {steps}. Other jobs' "
            "saves, copies, and steps that were rolled back or saved again do not "
            "count. Ask for fewer, list the ones that you want, or have the job keep "
            "more: see keep_last, or Trainer's save_total_limit."
        )
    if has_gap:
        logger.warning(
            "The last %d checkpoints up to %s are those of step %s, and saves between "
            "them seem to have been deleted, as happens around one that is kept as the "
            "best. If you want others, ask for fewer or list them.",
            *(count, place, steps),
        )
    return found


def _ours(
    run: Storage, name: str, newest: CheckpointSource, count: int
) -> tuple[list[CheckpointSource], bool]:
    """Return up to ``count`` commits, and whether a save between them is gone."""
    folders = find_folders(run)
    at = next((at for at, folder in enumerate(folders) if folder.name == name), None)
    if at is None:
        raise gone(newest.storage, newest.folder)
    found = [newest, *islice(_earlier(run, folders[:at], newest.manifest), count - 1)]
    abandoned = (save for each in found for save in each.manifest.abandoned or ())
    known = {save.serial for save in map(Attempt.parse, abandoned) if save}
    known |= {folder.serial for folder in folders}
    serials = range(found[-1].folder.serial, folders[at].serial)
    return found, any(serial not in known for serial in serials)


def _earlier(run: Storage, folders: list[Folder], newest: Manifest) -> Iterator[Reader]:
    """Yield the lineage's earlier commits, without those that it went back on."""
    lineage, step = newest.lineage, newest.step
    abandoned = set(newest.abandoned or ())

    def counts(save: Attempt | None) -> bool:
        # Without a record, as from 0.1.0, only falling steps show a roll-back.
        is_earlier = save and save.lineage == lineage and save.step < step
        return bool(save and is_earlier and save.folder not in abandoned)

    for folder in reversed(folders):
        if counts(folder.saved_as) and (commit := read_commit(run, folder)):
            manifest = commit.manifest  # Damage raises: it may not be passed over.
            if counts(Attempt.parse(manifest.folder)):
                yield Reader(run, folder, manifest)
                step = manifest.step
                abandoned.update(manifest.abandoned or ())


def _numbered(
    run: Storage, name: str, newest: CheckpointSource, count: int
) -> tuple[list[CheckpointSource], bool]:
    """The same for another tool's, whose names differ only by a lower number."""
    if not (own := _NUMBERED.fullmatch(name)):
        return [newest], False
    matches = filter(None, (_NUMBERED.fullmatch(entry.name) for entry in run.list()))
    series = {int(m[2]): m[0] for m in matches if m.group(1, 3) == own.group(1, 3)}
    lower = sorted((n for n in series if n < int(own[2])), reverse=True)[: count - 1]
    older = [open_source(run.at(run.location / series[n]), None) for n in lower]
    # Nothing records what was deleted, so only uneven numbers can show it.
    gaps = [later - earlier for later, earlier in pairwise([int(own[2]), *lower])]
    return [newest, *older], bool(gaps) and max(gaps) >= 2 * min(gaps)
