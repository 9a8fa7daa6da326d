"""The arguments that several commands share."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Annotated, Any

import typer

from asyncckpt.errors import CheckpointNotFoundError, UsageError, format_truncated
from asyncckpt.load.sources import weights
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.files import Files
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.recognise import foreign_names
from asyncckpt.storage import Location, Storage

_FOR_OTHERS = (
    "`asyncckpt inspect` shows that, and `asyncckpt copy` turns it into one of ours."
)


def step_option(help: str) -> Any:
    """``--step``, whose values are numbers or "best" once they are parsed."""
    return typer.Option("--step", parser=_parse_step, metavar="N|best", help=help)


def _parse_step(text: str) -> int | str:
    if text == "best":
        return text
    with suppress(ValueError):
        if (step := int(text)) >= 0:
            return step
    raise typer.BadParameter(f"give a whole number from 0 on, or best, not {text!r}.")


PathArgument = Annotated[
    str,
    typer.Argument(
        metavar="PATH",
        help="A run or one checkpoint, ours or another tool's: path or URL.",
    ),
]
Step = Annotated[
    str | None, step_option("The run's step N or its best, instead of its newest.")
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
TargetStorageOptions = Annotated[
    str | None,
    typer.Option(metavar="JSON|FILE", help="For a target that needs other ones."),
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
    if location.is_local and not os.path.exists(location.path):
        raise CheckpointNotFoundError(f"The folder {location} does not exist.")
    return Storage(location, parse_options(options))


def open_run(path: str, options: str | None) -> Storage:
    """Open a place for a command that takes only our own checkpoints."""
    storage = open_storage(path, options)
    if storage.location.is_local and not os.path.isdir(storage.location.path):
        raise UsageError(
            f"{storage.location} is a file. Give the folder of a run or of a "
            f"checkpoint. If another tool saved it, {_FOR_OTHERS}"
        )
    return storage


def others_in(storage: Storage) -> str | None:
    """Say what to do with other tools' checkpoints, if the folder seems to hold any."""
    names = foreign_names(storage)
    if names and names != [""]:
        listed = format_truncated(names, 3)
        return f"{storage.location} holds another tool's {listed}: {_FOR_OTHERS}"
    if names or weights.recognises(Files(storage)):
        return f"{storage.location} holds another tool's checkpoint: {_FOR_OTHERS}"
    return None


def is_foreign(reader: CheckpointSource) -> bool:
    """Whether it lies in another tool's files. A copy of such a one does not."""
    return not isinstance(reader, Reader)


def path_of(reader: CheckpointSource) -> str:
    return str(reader.place)


def is_selected(name: str, only: list[str] | None) -> bool:
    return not only or any(
        name == pattern
        or name.startswith((f"{pattern}/", f"{pattern}."))
        or fnmatchcase(name, pattern)
        for pattern in only
    )
