"""Finds the checkpoints that training went through on its way to a given one."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice

from asyncckpt.errors import CheckpointNotFoundError, format_truncated
from asyncckpt.format.names import Attempt
from asyncckpt.load.choice import open_source
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import find_folders, gone, read_commit

_NUMBERED = re.compile(r"(.*?)([0-9]{1,18})(\.[A-Za-z]+)?")


def with_ancestors(newest: CheckpointSource, count: int) -> list[CheckpointSource]:
    """Return ``newest`` and those before it, ``count`` in all, newest first."""
    place = newest.storage.location / newest.folder.name
    found = [newest]
    if count > 1 and place.parent:
        run = newest.storage.at(place.parent)
        is_ours = isinstance(newest, Reader)
        older = (_ours if is_ours else _numbered)(run, place.name, newest)
        found += islice(older, count - 1)
    if len(found) < count:
        steps = format_truncated(source.manifest.step for source in found)
        raise CheckpointNotFoundError(
            f"The last {count} checkpoints were asked for, but of the training that "
            f"led to {place}, there are only {len(found)}: step {steps}. Other jobs' "
            "saves, and steps that were rolled back or saved again, do not count. Ask "
            "for fewer, list the ones that you want, or raise the job's keep_last."
        )
    return found


def _ours(run: Storage, name: str, newest: CheckpointSource) -> Iterator[Reader]:
    """Yield the lineage's earlier commits, without those that it went back on."""
    folders = find_folders(run)
    at = next((at for at, folder in enumerate(folders) if folder.name == name), None)
    if at is None:
        raise gone(newest.storage, newest.folder)
    lineage, step = newest.manifest.lineage, newest.manifest.step
    abandoned = set(newest.manifest.abandoned or ())

    def counts(save: Attempt | None) -> bool:
        # Without a record, as from 0.1.0, only falling steps show a roll-back.
        is_earlier = save and save.lineage == lineage and save.step < step
        return bool(save and is_earlier and save.folder not in abandoned)

    for folder in reversed(folders[:at]):
        if counts(folder.saved_as) and (commit := read_commit(run, folder)):
            manifest = commit.manifest  # Damage raises: it may not be passed over.
            if counts(Attempt.parse(manifest.folder)):
                yield Reader(run, folder, manifest)
                step = manifest.step
                abandoned.update(manifest.abandoned or ())


def _numbered(
    run: Storage, name: str, newest: CheckpointSource
) -> Iterator[CheckpointSource]:
    """Yield another tool's checkpoints whose names differ only by a lower number."""
    if not (own := _NUMBERED.fullmatch(name)):
        return
    matches = filter(None, (_NUMBERED.fullmatch(entry.name) for entry in run.list()))
    series = {int(m[2]): m[0] for m in matches if m.group(1, 3) == own.group(1, 3)}
    for number in sorted(series, reverse=True):
        if number < int(own[2]):
            yield open_source(run.at(run.location / series[number]), None)
