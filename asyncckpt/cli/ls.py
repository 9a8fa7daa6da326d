"""``asyncckpt ls``."""

from __future__ import annotations

from typing import Any

from asyncckpt.cli.metadata import plain_metadata, value_text
from asyncckpt.cli.options import AsJson, Place, StorageOptions, open_storage
from asyncckpt.cli.output import (
    Column,
    Exit,
    iso_time,
    local_time,
    print_json,
    print_table,
    tell,
)
from asyncckpt.errors import DamagedCheckpointError, NewerFormatError, some
from asyncckpt.format.manifest import Manifest
from asyncckpt.load import choice
from asyncckpt.log import size_text
from asyncckpt.storage import Entry, Storage, in_parallel
from asyncckpt.storage.catalog import Folder, damaged, find_folders, read_commit

_COLUMNS = (
    Column("STEP", right=True),
    Column("STATE"),
    Column("SIZE", right=True),
    Column("RANKS", right=True, spare=3),
    Column("STRATEGY", spare=2),
    Column("SAVED", spare=5),
    Column("FOLDER", spare=1),
    Column("METADATA", spare=4, wraps=20),
)


def ls(
    path: Place, as_json: AsJson = False, storage_options: StorageOptions = None
) -> Exit:
    """List a run's saves, oldest first, with the damaged and the uncommitted."""
    storage = open_storage(path, storage_options)
    folders = find_folders(storage)
    if not folders:
        raise choice.none_in(storage)
    saves = in_parallel(lambda f: _look(storage, f), folders, storage.concurrency)
    if as_json:
        print_json(saves)
        return Exit.FINE
    print_table(_COLUMNS, [_row(save) for save in saves])
    for save in saves:
        if save["problem"]:
            tell(save["problem"])
    return Exit.FINE


def summary(path: str, manifest: Manifest) -> dict[str, Any]:
    return {
        "path": path,
        "step": manifest.step,
        "serial": manifest.serial,
        "lineage": manifest.lineage,
        "time": iso_time(manifest.time),
        "nbytes": manifest.nbytes,
        "world_size": manifest.world_size,
        "strategy": manifest.strategy,
        "metadata": plain_metadata(manifest),
    }


def _look(storage: Storage, folder: Folder) -> dict[str, Any]:
    commit = read_commit(storage, folder)
    entries = [] if folder.is_link else storage.list(folder.name)
    attempt = folder.attempt
    path = str(storage.location / folder.name)
    save: dict[str, Any] = {
        "path": path,
        "state": "uncommitted",
        "step": attempt and attempt.step,
        "serial": attempt and attempt.serial,
        "lineage": attempt and attempt.lineage,
        "nbytes": sum(entry.size for entry in entries),
        **dict.fromkeys(("time", "world_size", "strategy", "metadata", "problem")),
    }
    if commit is None:
        return save
    try:
        found = summary(path, commit.manifest)
        if lack := _lack(commit.manifest, entries):
            if read_commit(storage, folder) is None:
                return save  # retention is deleting it
            save |= found
            raise DamagedCheckpointError(lack)
    except DamagedCheckpointError as error:
        problem = str(damaged(storage, folder, error))
        return save | {"state": "damaged", "problem": problem}
    except NewerFormatError as error:
        return save | {"state": "newer", "problem": str(error)}
    return save | found | {"state": "committed"}


def _lack(manifest: Manifest, entries: list[Entry]) -> str | None:
    """The damage that a listing alone shows."""
    sizes = {entry.name: entry.size for entry in entries}
    for index in manifest.indexes:
        if sizes.get(index.name) != index.size:
            return f"{index.name} is missing or has the wrong size"
    stored = sum(size for name, size in sizes.items() if name.endswith(".safetensors"))
    return "a shard is missing or cut short" if stored < manifest.nbytes else None


def _row(save: dict[str, Any]) -> list[Any]:
    metadata = save["metadata"] or {}
    pairs = (f"{key}={value_text(item, brief=True)}" for key, item in metadata.items())
    return [
        save["step"],
        save["state"],
        size_text(save["nbytes"]),
        save["world_size"],
        save["strategy"],
        save["time"] and local_time(save["time"]),
        save["path"].rpartition("/")[2],
        some(pairs, 4, " "),
    ]
