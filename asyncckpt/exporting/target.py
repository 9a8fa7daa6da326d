"""Where an export may go, and which files it replaces there. The source's stay."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from asyncckpt.errors import UsageError, format_truncated
from asyncckpt.exporting.plan import ExportPlan
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.recognise import foreign_names
from asyncckpt.storage import Location, Storage

_SHARD = re.compile(r"-\d+-of-\d+\.")


def open_target(
    target: Location, reader: CheckpointSource, options: Mapping[str, Any] | None
) -> Storage:
    source = reader.storage.location / reader.folder.name
    is_inside = f"{target}/".startswith(f"{source}/")
    if is_inside and isinstance(reader, Reader):
        raise UsageError(
            f"The target lies in the checkpoint {source}, and would be deleted with "
            "it. Choose a folder outside it."
        )
    if options is None and target.protocol == source.protocol:
        storage = reader.storage.at(target)
    else:
        storage = Storage(target, options)
    if target == source or (is_inside and foreign_names(storage) == [""]):
        raise UsageError(
            f"The target {target} is the checkpoint or a part of it, and an export "
            "would mix its files with those. Choose a new folder."
        )
    return storage


def old_files(
    storage: Storage, reader: CheckpointSource, plan: ExportPlan, overwrite: bool
) -> list[str]:
    """Return the files that the export must replace."""
    found = [e.name for e in storage.list() if re.fullmatch(plan.replaces, e.name)]
    source = reader.storage.location / reader.folder.name
    is_beside = storage.location == source.parent and not isinstance(reader, Reader)
    # An index may list any of them, and a config there is where the export's is from.
    if is_beside and any(
        name == source.name or source.name.endswith(".json") or "config" in name
        for name in found
    ):
        raise UsageError(
            f"The export would replace {format_truncated(found, 4)}, and the source "
            f"{source} may need that. Choose another target."
        )
    if found and not overwrite:
        raise UsageError(
            f"{storage.location} already holds {format_truncated(found, 4)}. Choose "
            "another target, or pass overwrite=True (--overwrite) to replace them."
        )
    return found


def remove_old(storage: Storage, old: list[str]) -> None:
    """Delete an old export, beginning with the file that makes it loadable."""
    first = [n for n in old if ".safetensors" in n and not _SHARD.search(n)]
    storage.delete(first)
    storage.delete(name for name in old if name not in first)
