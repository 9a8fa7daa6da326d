"""``asyncckpt ls``."""

from __future__ import annotations

from collections import defaultdict
from typing import Annotated, Any

import typer

from asyncckpt.cli.metadata import plain_metadata, value_text
from asyncckpt.cli.options import AsJson, StorageOptions, open_run, others_in
from asyncckpt.cli.output import (
    Column,
    Exit,
    iso_time,
    local_time,
    print_json,
    print_table,
    tell,
)
from asyncckpt.cli.tier import ls_tier, node_folders
from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    NewerFormatError,
    format_truncated,
)
from asyncckpt.format.manifest import Manifest
from asyncckpt.load import choice
from asyncckpt.log import size_text
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import (
    Folder,
    damaged,
    find_folders,
    listed_damage,
    read_commit,
)
from asyncckpt.threads import in_parallel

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
    path: Annotated[
        str,
        typer.Argument(
            metavar="PATH",
            help="A run, one checkpoint, or a local tier: folder or URL.",
        ),
    ],
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> Exit:
    """List a run's saves, oldest first, with the damaged and the uncommitted."""
    storage = open_run(path, storage_options)
    folders = find_folders(storage)
    if nodes := node_folders(storage, folders):
        ls_tier(nodes, as_json)
        return Exit.FINE
    if not folders:
        if others := others_in(storage):
            raise CheckpointNotFoundError(
                f"ls lists only asyncckpt's checkpoints. {others}"
            )
        raise choice.none_in(storage)
    saves = in_parallel(lambda f: _look(storage, f), folders, storage.concurrency)
    _mark_last_finite(saves)
    if as_json:
        print_json(saves)
        return Exit.FINE
    print_table(_COLUMNS, [_row(save) for save in saves])
    for save in saves:
        if save["problem"]:
            tell(save["problem"])
    _tell_of_non_finite(saves)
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
        "finite": manifest.finite,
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
        "finite": None,
        "last_finite": False,
    }
    if commit is None:
        return save
    try:
        found = summary(path, commit.manifest)
        if lack := listed_damage(commit.manifest, entries):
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


def _mark_last_finite(saves: list[dict[str, Any]]) -> None:
    """Mark each lineage's newest finite checkpoint, which retention keeps."""
    finite = (s for s in saves if s["finite"] and s["state"] == "committed")
    for save in {save["lineage"]: save for save in finite}.values():
        save["last_finite"] = True


def _tell_of_non_finite(saves: list[dict[str, Any]]) -> None:
    steps, last_finite = defaultdict(list), {}
    for save in saves:
        if save["finite"] is False:
            steps[save["lineage"]].append(save["step"])
        elif save["last_finite"]:
            last_finite[save["lineage"]] = save
    for lineage, of_lineage in steps.items():
        text = (
            f"Some weights are NaN or infinite at step {format_truncated(of_lineage)}."
        )
        if last := last_finite.get(lineage):
            text += (
                f" The last finite checkpoint is step {last['step']}: {last['path']}"
            )
        tell(text)


def _row(save: dict[str, Any]) -> list[Any]:
    metadata = save["metadata"] or {}
    pairs = (f"{key}={value_text(item, brief=True)}" for key, item in metadata.items())
    is_non_finite = save["state"] == "committed" and save["finite"] is False
    return [
        save["step"],
        "non-finite" if is_non_finite else save["state"],
        size_text(save["nbytes"]),
        save["world_size"],
        save["strategy"],
        save["time"] and local_time(save["time"]),
        save["path"].rpartition("/")[2],
        format_truncated(pairs, 4, " "),
    ]
