"""``asyncckpt diff``."""

from __future__ import annotations

import math
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from asyncckpt.cli.options import (
    AsJson,
    Only,
    PathArgument,
    StorageOptions,
    is_foreign,
    is_selected,
    open_storage,
    parse_options,
    path_of,
    step_option,
)
from asyncckpt.cli.output import (
    Column,
    Exit,
    count_text,
    print_json,
    print_table,
    progress_bar,
    say,
)
from asyncckpt.errors import UsageError, format_truncated
from asyncckpt.load import choice
from asyncckpt.load.checkpoint import open_step
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.verify import complete_crcs
from asyncckpt.storage import Location

if TYPE_CHECKING:
    from asyncckpt.cli.tally import Difference

_COLUMNS = (
    Column("NAME", wraps=50),
    Column("DIFFERENCE", wraps=20),
    Column("MAX ABS", right=True),
    Column("RELATIVE", right=True, spare=1),
)


def diff(
    path: PathArgument,
    other: Annotated[
        str | None,
        typer.Argument(
            metavar="[OTHER]", help="Another. Without it, the run's two newest."
        ),
    ] = None,
    steps: Annotated[
        list[str] | None,
        step_option(
            "Twice: the two steps. Once: that step of both runs, or of one run "
            "against its newest."
        ),
    ] = None,
    only: Only = None,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
    other_storage_options: Annotated[
        str | None,
        typer.Option(metavar="JSON|FILE", help="For an OTHER that needs other ones."),
    ] = None,
) -> Exit:
    """Compare two checkpoints bit for bit, whatever layouts saved them."""
    first, second = _pair(
        path, other, steps or [], storage_options, other_storage_options
    )
    with progress_bar("comparing") as progress:
        from asyncckpt.cli.compare import compare

        result = compare(first, second, lambda n: is_selected(n, only), progress)
        # A difference may be damage. One CRC may cover far more than was asked for.
        for source in (first, second) if result.differences or not only else ():
            complete_crcs(source)
    count, found = result.count, result.differences
    if only and not count:
        raise UsageError(
            f"Nothing matches {format_truncated(only)}. The first checkpoint holds "
            f"{format_truncated(first.manifest.components)}."
        )
    sides = [{"path": path_of(r), "step": r.manifest.step} for r in (first, second)]
    if as_json:
        differences = [_as_json(difference) for difference in found]
        report = {"first": sides[0], "second": sides[1], "compared": count}
        report["not_compared"] = result.not_compared
        print_json(report | {"equal": not found, "differences": differences})
    else:
        for label, side in zip(("first: ", "second:"), sides, strict=True):
            say(f"{label} step {side['step']}, {side['path']}")
        say()
        if found:
            print_table(_COLUMNS, [_row(difference) for difference in found])
            say()
        verdict = f"{len(found):,} not equal" if found else "all equal, bit for bit"
        if result.not_compared and not found:
            verdict = "equal as far as they can be compared"
        say(f"Compared {count_text(count, 'name')}: {verdict}.")
        for what in result.not_compared:
            say(f"Not compared: {what}.")
    return Exit.FOUND if found else Exit.FINE


def _pair(
    path: str,
    other: str | None,
    steps: list[str],
    options: str | None,
    other_options: str | None,
) -> tuple[CheckpointSource, CheckpointSource]:
    if len(steps) > 2:
        raise UsageError("Give --step twice at most.")
    if other is None and parse_options(other_options) is not None:
        raise UsageError("--other-storage-options is for a second path. Give one.")
    storage = open_storage(path, options)
    first = open_step(storage, steps[0] if steps else None)
    if other is not None:
        # One cloud's credentials must not go to another's client.
        is_alike = storage.location.shares_options_with(Location.parse(other))
        if is_alike and not other_options:
            other_options = options
        step = steps[-1] if steps else None
        return first, open_step(open_storage(other, other_options), step)
    if steps:
        return first, open_step(storage, steps[1] if steps[1:] else None)
    if is_foreign(first):
        raise UsageError(
            f"Another tool saved {path_of(first)}. Give a second path, or --step."
        )
    commits = list(islice(choice.newest(storage), 2))
    if len(commits) < 2:
        raise UsageError(
            f"{storage.location} holds one checkpoint. Give a second path."
        )
    newest, before = (Reader(storage, c.folder, c.manifest) for c in commits)
    return before, newest


def _as_json(difference: Difference) -> dict[str, Any]:
    return {
        key: str(value)
        if isinstance(value, float) and not math.isfinite(value)
        else value
        for key, value in asdict(difference).items()
    }


def _row(difference: Difference) -> list[Any]:
    figures = (difference.max_abs, difference.relative)
    texts = (None if figure is None else f"{figure:.2e}" for figure in figures)
    where = f", on rank {difference.rank}" if difference.rank else ""
    return [difference.name, difference.detail + where, *texts]
