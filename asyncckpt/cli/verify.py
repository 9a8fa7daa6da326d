"""``asyncckpt verify``."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from asyncckpt.cli.metadata import plain_metadata
from asyncckpt.cli.options import AsJson, PathArgument, StorageOptions, open_storage
from asyncckpt.cli.output import (
    Column,
    Exit,
    print_json,
    print_table,
    progress_bar,
    tell,
)
from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    NewerFormatError,
    format_truncated,
)
from asyncckpt.load import choice
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.verify import ValueCheck
from asyncckpt.load.verify import verify as verify_bytes
from asyncckpt.log import size_text
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Commit, newest_first

_COLUMNS = (
    Column("STEP", right=True),
    Column("STATE"),
    Column("SIZE", right=True),
    Column("FOLDER", spare=1),
)


def verify(
    path: PathArgument,
    step: Annotated[
        int | None,
        typer.Option("--step", min=0, metavar="N", help="Only the run's step N."),
    ] = None,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> Exit:
    """Check every byte and value of a checkpoint, or of each one in a run."""
    storage = open_storage(path, storage_options)
    if step is None:
        commits = list(choice.newest(storage))[::-1]
    else:  # every save of that step
        commits = list(newest_first(storage, step))[::-1]
        commits = commits or [choice.of_step(storage, step)]
    results = []
    for number, commit in enumerate(commits, 1):
        label = f"step {commit.step} ({number} of {len(commits)})"
        results.append(_check(storage, commit, label))
    if as_json:
        print_json(results)
    else:
        print_table(_COLUMNS, [_row(result) for result in results])
        for result in results:
            if result["problem"]:
                tell(result["problem"])
    states = {result["state"] for result in results}
    if states & {"damaged", "non-finite"}:
        return Exit.FOUND
    if "newer" in states:
        return Exit.FAILED
    return Exit.FINE if "sound" in states else Exit.NOT_FOUND


def _check(storage: Storage, commit: Commit, label: str) -> dict[str, Any]:
    result: dict[str, Any] = {
        "path": str(storage.location / commit.folder.name),
        "step": commit.step,
        "state": "sound",
        "nbytes": None,
        "problem": None,
        "non_finite": None,
    }
    try:
        reader = Reader(storage, commit.folder, commit.manifest)
        result["nbytes"] = reader.manifest.nbytes
        with reader.naming_damage(), progress_bar(label) as progress:
            plain_metadata(reader.manifest)
            values = ValueCheck(reader)
            verify_bytes(reader, progress, values.inspect)
    except DamagedCheckpointError as error:
        return result | {"state": "damaged", "problem": str(error)}
    except NewerFormatError as error:
        return result | {"state": "newer", "problem": str(error)}
    except CheckpointNotFoundError:  # by a running job's retention
        return result | {"state": "gone"}
    result["non_finite"] = values.counts()
    if weights := values.in_trainable_weights():
        result["state"] = "non-finite"
        result["problem"] = (
            f"The checkpoint {result['path']} is intact, but has NaN or infinite "
            f"values in {format_truncated(weights, 3)}."
        )
    return result


def _row(result: dict[str, Any]) -> list[Any]:
    size = None if result["nbytes"] is None else size_text(result["nbytes"])
    return [result["step"], result["state"], size, result["path"].rpartition("/")[2]]
