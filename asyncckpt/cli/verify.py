"""``asyncckpt verify``."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, NamedTuple

from asyncckpt.cli.metadata import plain_metadata
from asyncckpt.cli.options import (
    AsJson,
    PathArgument,
    StorageOptions,
    open_storage,
    path_of,
    step_option,
)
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
    UsageError,
    format_truncated,
)
from asyncckpt.load.best import open_best
from asyncckpt.load.choice import open_source
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.omissions import reader_notes
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.recognise import foreign_names
from asyncckpt.load.verify import ValueCheck
from asyncckpt.load.verify import verify as verify_bytes
from asyncckpt.log import size_text
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import CheckpointGone, Commit, Folder, gone, newest_first

_COLUMNS = (
    Column("STEP", right=True),
    Column("STATE"),
    Column("SIZE", right=True),
    Column("FOLDER", spare=1),
)


class _Save(NamedTuple):
    path: str
    step: int | None  # Another tool's is known only once it is open.
    open: Callable[[], CheckpointSource]


def verify(
    path: PathArgument,
    step: Annotated[
        str | None, step_option("Only the run's step N, or its best.")
    ] = None,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
) -> Exit:
    """Check every byte and value of a checkpoint, or of each one in a run."""
    storage = open_storage(path, storage_options)
    if step == "best":
        best = open_best(storage)
        saves = [_Save(path_of(best), best.manifest.step, lambda: best)]
    else:
        saves = _saves(storage, None if step is None else int(step))
    results = []
    for number, save in enumerate(saves, 1):
        name = (
            save.path.rpartition("/")[2] if save.step is None else f"step {save.step}"
        )
        label = f"{name} ({number} of {len(saves)})"
        results.append(_check(save, label, is_one_of_many=len(saves) > 1))
    if as_json:
        print_json(results)
    else:
        print_table(_COLUMNS, [_row(result) for result in results])
        for result in results:
            if result["problem"]:
                tell(result["problem"])
            for note in result["notes"]:
                tell(f"note: {note}")
    states = {result["state"] for result in results}
    if states & {"damaged", "non-finite"}:
        return Exit.FOUND
    if "newer" in states:
        return Exit.FAILED
    return Exit.FINE if "sound" in states else Exit.NOT_FOUND


def _saves(storage: Storage, step: int | None) -> list[_Save]:
    """Return our checkpoints, oldest first. Only if there is none, another tool's."""
    is_file = storage.location.is_local and not os.path.isdir(storage.location.path)
    commits = [] if is_file else list(newest_first(storage, step))[::-1]
    if commits:
        return [_ours(storage, commit) for commit in commits]
    names = [] if is_file or step is not None else foreign_names(storage)
    if len(names) < 2:
        return [_foreign(storage, step)]
    with suppress(DamagedCheckpointError, NewerFormatError, UsageError):
        open_source(storage, None)  # It raises if a run of ours here has taken over.
    names.sort(key=lambda name: (len(name), name))
    return [_numbered(storage, name) for name in names]


def _ours(storage: Storage, commit: Commit) -> _Save:
    path = str(storage.location / commit.folder.name)
    return _Save(
        path, commit.step, lambda: Reader(storage, commit.folder, commit.manifest)
    )


def _foreign(storage: Storage, step: int | None) -> _Save:
    return _Save(str(storage.location), None, lambda: open_source(storage, step))


def _numbered(run: Storage, name: str) -> _Save:
    """One of another tool's series, which may be pruned before its turn."""

    def open_it() -> CheckpointSource:
        if all(entry.name != name for entry in run.list()):
            raise gone(run, Folder(name, 0), is_ours=False)
        return open_source(run.at(run.location / name), None)

    return _Save(str(run.location / name), None, open_it)


def _check(save: _Save, label: str, *, is_one_of_many: bool) -> dict[str, Any]:
    result: dict[str, Any] = {
        "path": save.path,
        "step": save.step,
        "state": "sound",
        "nbytes": None,
        "problem": None,
        "non_finite": None,
        "notes": [],
    }
    try:
        reader = save.open()
        manifest = reader.manifest
        result.update(path=path_of(reader), step=manifest.step, nbytes=manifest.nbytes)
        with reader.naming_damage(), progress_bar(label) as progress:
            plain_metadata(manifest)
            values = ValueCheck(reader)
            result["notes"] = reader_notes(reader)
            result["notes"] += verify_bytes(reader, progress, values)
    except DamagedCheckpointError as error:
        return result | {"state": "damaged", "problem": str(error)}
    except NewerFormatError as error:
        return result | {"state": "newer", "problem": str(error)}
    except CheckpointGone as error:
        return result | {"state": "gone", "problem": str(error)}
    except CheckpointNotFoundError as error:
        if save.step is not None:  # It is one node's part of a local checkpoint.
            return result | {"state": "gone", "problem": str(error)}
        if not is_one_of_many:
            raise
        return result | {"state": "damaged", "problem": str(error)}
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
