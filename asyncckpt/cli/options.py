"""The arguments that several commands share."""

from __future__ import annotations

import json
import os
from fnmatch import fnmatchcase
from typing import Annotated, Any

import typer

from asyncckpt.errors import CheckpointNotFoundError, UsageError
from asyncckpt.load import choice
from asyncckpt.load.sources.ours import Reader
from asyncckpt.storage import Location, Storage

PathArgument = Annotated[
    str, typer.Argument(metavar="PATH", help="A run or one checkpoint: folder or URL.")
]
Step = Annotated[
    int | None,
    typer.Option(
        "--step", min=0, metavar="N", help="The run's step N, instead of its newest."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for a program.")]
Only = Annotated[
    list[str] | None,
    typer.Option(
        "--only",
        metavar="NAME",
        help="An object or tensors, such as model or '*/exp_avg'. Repeatable.",
    ),
]
StorageOptions = Annotated[
    str | None,
    typer.Option(
        "--storage-options",
        metavar="JSON|FILE",
        envvar="ASYNCCKPT_STORAGE_OPTIONS",
        help="fsspec options. Keep secrets in a file or in the variable.",
    ),
]


def parse_options(text: str | None) -> dict[str, Any] | None:
    """Parse the JSON. No error message quotes ``text``, which may hold a secret."""
    if not text:
        return None
    try:
        if not text.lstrip().startswith("{"):
            with open(os.path.expanduser(text), encoding="utf-8") as file:
                text = file.read()
        options = json.loads(text)
    except OSError as error:
        raise UsageError(
            "The storage options are neither a JSON object nor a file that can be "
            f'read ({error.strerror}). Write them as {{"endpoint_url": "..."}}.'
        ) from None
    except json.JSONDecodeError as error:
        raise UsageError(
            f"The storage options are not valid JSON: {error.msg}, in line "
            f"{error.lineno} at column {error.colno}."
        ) from None
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise UsageError("The storage options must be a JSON object.")
    return options


def open_storage(path: str, options: str | None) -> Storage:
    location = Location.parse(path)
    if location.is_local and not os.path.isdir(location.path):
        if os.path.exists(location.path):
            raise UsageError(
                f"{location} is a file. Give the folder of a run or of a checkpoint."
            )
        raise CheckpointNotFoundError(f"The folder {location} does not exist.")
    return Storage(location, parse_options(options))


def open_reader(storage: Storage, step: int | None) -> Reader:
    if step is None:
        commit = next(choice.newest(storage))
    else:
        commit = choice.of_step(storage, step)
    return Reader(storage, commit.folder, commit.manifest)


def path_of(reader: Reader) -> str:
    return str(reader.storage.location / reader.folder.name)


def is_selected(name: str, only: list[str] | None) -> bool:
    return not only or any(
        name == pattern
        or name.startswith((f"{pattern}/", f"{pattern}."))
        or fnmatchcase(name, pattern)
        for pattern in only
    )
