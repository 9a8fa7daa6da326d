"""``asyncckpt gc``."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from asyncckpt.cli.options import AsJson, StorageOptions, open_run, others_in
from asyncckpt.cli.output import Column, Exit, print_json, print_table, say, say_freed
from asyncckpt.cli.tier import gc_tier, node_folders
from asyncckpt.errors import CheckpointNotFoundError
from asyncckpt.log import size_text
from asyncckpt.save.gc import Leftover, find_leftovers, remove
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import find_folders

_COLUMNS = (
    Column("STEP", right=True),
    Column("STATE"),
    Column("SIZE", right=True, spare=2),
    Column("FOLDER", spare=1),
    Column("WHY", wraps=20),
)


def gc(
    path: Annotated[
        str,
        typer.Argument(metavar="PATH", help="A run, or a local tier: folder or URL."),
    ],
    delete: Annotated[
        bool, typer.Option("--delete", help="Delete them. Without it, a dry run.")
    ] = False,
    job_ended: Annotated[
        bool,
        typer.Option(
            "--job-ended",
            help="You are sure that nothing is saving or copying to this run, so its "
            "last unfinished saves can go too. In a local tier, everything goes.",
        ),
    ] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> Exit:
    """Clear the saves that will never commit. It never deletes a run's checkpoint."""
    storage = open_run(path, storage_options)
    if storage.location.is_local and (
        nodes := node_folders(storage, find_folders(storage))
    ):
        gc_tier(nodes, delete=delete, job_ended=job_ended, as_json=as_json)
        return Exit.FINE
    leftovers = find_leftovers(storage, job_ended=job_ended)
    if not (leftovers or storage.location.is_local or storage.list()):
        raise CheckpointNotFoundError(
            f"There is nothing at {storage.location}. Give the path of a run."
        )
    results = [_clear(storage, leftover, delete) for leftover in leftovers]
    if as_json:
        print_json(results)
        return Exit.FINE
    if not results:
        say(f"{storage.location} has no unfinished saves.")
        if not find_folders(storage) and (others := others_in(storage)):
            say(f"gc deletes only what asyncckpt wrote. {others}")
        return Exit.FINE
    print_table(_COLUMNS, [_row(result) for result in results])
    sizes = [result["nbytes"] for result in results if result["state"] != "kept"]
    say_freed(sizes, delete=delete)
    if any(leftover.may_commit for leftover in leftovers):
        say("If no job is running, --job-ended clears the unfinished ones too.")
    return Exit.FINE


def _clear(storage: Storage, leftover: Leftover, delete: bool) -> dict[str, Any]:
    state, reason = "abandoned" if leftover.is_abandoned else "kept", leftover.reason
    if delete and leftover.is_abandoned:
        state = "deleted"
        if not remove(storage, leftover):
            state, reason = "kept", "it has just committed"
    return {
        "path": str(storage.location / leftover.attempt.folder),
        "step": leftover.attempt.step,
        "state": state,
        "nbytes": leftover.nbytes,
        "reason": reason,
    }


def _row(result: dict[str, Any]) -> list[Any]:
    size, folder = size_text(result["nbytes"]), result["path"].rpartition("/")[2]
    return [result["step"], result["state"], size, folder, result["reason"]]
