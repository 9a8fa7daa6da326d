"""Tables, JSON, progress bars and exit codes. All text passes through here."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from enum import IntEnum
from typing import Any, NamedTuple

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from asyncckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    UsageError,
    printable,
)
from asyncckpt.load.verify import Progress
from asyncckpt.log import size_text

_GAP = 2
_STYLES = {
    **dict.fromkeys(("committed", "complete", "sound", "deleted"), "green"),
    **dict.fromkeys(("uncommitted", "abandoned", "newer"), "yellow"),
    "damaged": "red",
}


class Exit(IntEnum):
    FINE = 0
    FOUND = 1  # damage, or a difference
    USAGE = 2
    NOT_FOUND = 3
    FAILED = 4
    INTERRUPTED = 130
    CLOSED_PIPE = 141


class Column(NamedTuple):
    """A table's column, and how it shrinks in a narrow terminal."""

    title: str
    right: bool = False
    spare: int = 0  # the order in which columns are dropped, 1 first
    wraps: int = 0  # the width that it wraps to before any is dropped


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which here means damage


def exit_code(error: CheckpointError) -> Exit:
    for kind, code in (
        (DamagedCheckpointError, Exit.FOUND),
        (UsageError, Exit.USAGE),
        (CheckpointNotFoundError, Exit.NOT_FOUND),
    ):
        if isinstance(error, kind):
            return code
    return Exit.FAILED


def one_line(value: object) -> str:
    """Escape a name, so that it can neither act on the terminal nor forge a row."""
    return printable(str(value)).replace("\n", "\\n")


def say(text: str = "") -> None:
    print(one_line(text))


def say_freed(sizes: Sequence[int], *, delete: bool) -> None:
    """Sum up the folders that ``gc`` has deleted, or would."""
    amount = f"{count_text(len(sizes), 'folder')}, {size_text(sum(sizes))}"
    say()
    if not sizes:
        say("Nothing can be deleted safely.")
    elif delete:
        say(f"Deleted {amount}.")
    else:
        say(f"This was a dry run. --delete removes {amount}.")


def tell(text: str) -> None:
    with suppress(OSError):
        sys.stdout.flush()
    with suppress(OSError):
        print(printable(text), file=sys.stderr)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def print_table(
    columns: Sequence[Column], rows: Sequence[Sequence[Any]], *, header: bool = True
) -> None:
    """Print a table that fits the terminal. In a pipe, each row is one whole line."""
    lines = [[column.title for column in columns]] if header else []
    lines += [["-" if cell is None else one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]
    if sys.stdout.isatty():
        _print_fitted(columns, lines, widths, header)
        return
    for line in lines:
        cells = []
        for column, cell, width in zip(columns, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if column.right else cell + padding)
        print((" " * _GAP).join(cells).rstrip())


def _print_fitted(
    columns: Sequence[Column], lines: list[list[str]], widths: list[int], header: bool
) -> None:
    console = _Console()
    shown = list(range(len(columns)))
    least = [min(w, c.wraps or w) for c, w in zip(columns, widths, strict=True)]
    for at in sorted(shown, key=lambda at: columns[at].spare):
        needed = sum(least[other] + _GAP for other in shown) - _GAP
        if columns[at].spare and needed > console.width:
            shown.remove(at)
    table = Table(box=None, pad_edge=False, show_header=header, header_style="bold")
    for at in shown:
        column = columns[at]
        table.add_column(
            column.title,
            justify="right" if column.right else "left",
            no_wrap=not column.wraps,
            overflow="fold",
        )
    for line in lines[header:]:
        styles = [
            _STYLES.get(cell, "") if column.title == "STATE" else ""
            for column, cell in zip(columns, line, strict=True)
        ]
        table.add_row(*(Text(line[at], styles[at]) for at in shown))
    console.print(table)


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """Show a progress bar on a terminal, and remove it when the work is done."""
    if not sys.stderr.isatty():
        yield None
        return
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(binary_units=True),
        bars.TimeRemainingColumn(),
        console=_Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task(one_line(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def silence_stdout() -> None:
    """Discard stdout, so that Python does not report a failed flush at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def iso_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def local_time(iso: str) -> str:
    return f"{datetime.fromisoformat(iso).astimezone():%Y-%m-%d %H:%M}"
