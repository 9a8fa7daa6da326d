"""The errors that asyncckpt raises. Each also extends the built-in that fits it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from numbers import Real
from operator import index
from typing import Any


class CheckpointError(Exception):
    """Base of every error that asyncckpt raises."""

    def __init__(self, message: str) -> None:
        # Messages quote names from users and from strangers' checkpoints.
        super().__init__(printable(message))


class UsageError(CheckpointError, ValueError):
    """An argument is wrong, or the call was made at the wrong moment."""


class UnsupportedStateError(CheckpointError, TypeError):
    """The job holds state that cannot be saved or restored correctly."""


class MissingDependencyError(CheckpointError, ImportError):
    """An optional package is needed. The message holds the install command."""


class HostMemoryError(CheckpointError, MemoryError):
    """The node has too little memory for the snapshot."""


class StorageError(CheckpointError, OSError):
    """The disk or the object store failed, refused or could not be reached."""


class CommitUnknownError(StorageError):
    """The save may or may not have committed. Nothing was deleted."""


class OutageError(StorageError):
    """A fault that costs a save, but not the job. The name is not public.

    The store is down within ``max_outage``, or the local tier has lost a file.
    """


class OutageAtCommitError(OutageError, CommitUnknownError):
    """The same, with the manifest on its way."""


class RankError(CheckpointError, RuntimeError):
    """Ranks were absent, fell silent or made different calls."""


class WaitTimeoutError(CheckpointError, TimeoutError):
    """``result(timeout)`` ran out. The save goes on."""


class CheckpointNotFoundError(CheckpointError, FileNotFoundError):
    """The checkpoint that was asked for does not exist."""


class DamagedCheckpointError(CheckpointError):
    """A committed checkpoint's files are missing, cut short or changed."""


class NewerFormatError(CheckpointError):
    """The checkpoint needs a newer version of asyncckpt."""


class MismatchError(CheckpointError, ValueError):
    """The checkpoint does not fit the live objects. Nothing was changed."""


def as_checkpoint_error(error: BaseException) -> CheckpointError:
    """``error`` itself if it is one of ours, else one of ours that it caused."""
    if isinstance(error, CheckpointError):
        return error
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    ours = CheckpointError(text)
    # torch's CPU allocator raises a RuntimeError.
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text:
        ours = HostMemoryError(f"{text}. Raise the job's memory limit.")
    ours.__cause__ = error
    return ours


def describe_error(error: BaseException) -> tuple[str, str]:
    """The class and the message, which is all that travels to another rank."""
    error = as_checkpoint_error(error)
    cls = next(cls for cls in type(error).__mro__ if cls.__module__ == __name__)
    return cls.__name__, str(error)


def rebuild_error(name: str, message: str) -> CheckpointError:
    cls: type[CheckpointError] = globals()[name]
    return cls(message)


def whole_number(value: Any, name: str, least: int = 0) -> int:
    """An argument as an ``int``. NumPy's and torch's integers will do."""
    with suppress(TypeError):
        if not isinstance(value, bool) and least <= (number := index(value)) < 1 << 63:
            return number
    raise UsageError(f"{name} must be a whole number from {least} on, not {value!r}.")


def printable(text: str) -> str:
    """Escape every character that a terminal would act on, except the newline."""
    if text.isprintable():
        return text
    return "".join(
        c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode()
        for c in text
    )


def format_truncated(
    items: Iterable[object], limit: int = 8, separator: str = ", "
) -> str:
    """List the first few of ``items`` for a message, and count the rest."""
    texts = [str(item) for item in items]
    if len(texts) > limit:
        texts[limit:] = [f"and {len(texts) - limit} more"]
    return separator.join(texts)


_FOREVER = 1e8  # seconds; locks and sockets refuse much longer timeouts


def seconds_of(value: object, name: str) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if (
        isinstance(seconds, Real)
        and not isinstance(seconds, bool)
        and 0 < float(seconds) < math.inf
    ):
        return min(float(seconds), _FOREVER)
    raise UsageError(
        f"{name} must be a finite time above 0 seconds, not {value!r}. Give a number "
        "of seconds, or a timedelta."
    )


_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?) *(?:([KMGT])(I?))?B?")


def bytes_of(size: object, name: str) -> int:
    """An argument that is a number of bytes, or text such as ``8GiB``."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size.strip().upper())):
            raise UsageError(
                f"{name} must be a size such as 5GB or 500MiB, not {size!r}."
            )
        power = " KMGT".index(match[2] or " ")
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    return whole_number(size, name, 1)


def flag_of(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}.")
    return value
