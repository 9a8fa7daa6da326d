"""Refuses a target that is no run's folder, or whose use would change the source."""

from __future__ import annotations

import os

from asyncckpt.errors import UsageError
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.recognise import foreign_names
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import find_folders


def check_target(run: Storage, source: CheckpointSource, given: Location) -> None:
    """``given`` is the path that the source was found at."""
    target, place = run.location, source.place
    if target.is_local and os.path.isfile(target.path):
        raise UsageError(f"{target} is a file. Give the folder of a run, new or not.")
    is_inside = f"{target}/".startswith(f"{place}/")
    is_its_run = isinstance(source, Reader) and target == place.parent
    if (is_inside or is_its_run or target == given) and _is_one_store(run, source):
        where = "lies in" if is_inside else "holds"
        raise UsageError(
            f"The target {where} the source, {place}, and a copy never changes that. "
            "Choose another folder."
        )
    is_ours = any(not folder.name for folder in find_folders(run))
    if is_ours or foreign_names(run) == [""]:
        raise UsageError(
            f"{target} is a checkpoint, and nothing may be copied into one. Give the "
            "folder of a run, new or not."
        )


def _is_one_store(run: Storage, source: CheckpointSource) -> bool:
    """Two endpoints may each have a bucket of this name. Only one has the source."""
    place = source.place
    if place.is_local:
        return True
    if place.parent and not source.storage.at(place).list():  # It is a single file.
        place = place.parent
    return run.at(place).list() == source.storage.at(place).list()
