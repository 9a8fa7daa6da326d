"""``asyncckpt export``."""

from __future__ import annotations

from typing import Annotated

import typer

from asyncckpt.cli.options import (
    AsJson,
    PathArgument,
    StorageOptions,
    TargetStorageOptions,
    open_storage,
    parse_options,
    path_of,
    step_option,
)
from asyncckpt.cli.output import (
    Column,
    Exit,
    print_json,
    print_table,
    progress_bar,
    say,
)
from asyncckpt.errors import format_truncated
from asyncckpt.load.checkpoint import open_step
from asyncckpt.log import size_text
from asyncckpt.storage import Location

_COLUMNS = (Column("FILE", wraps=20), Column("SIZE", right=True))


def export(
    path: PathArgument,
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="Where to write: folder or URL.")
    ],
    steps: Annotated[
        list[str] | None,
        step_option(
            "The run's step N or its best, instead of its newest. Repeat it for the "
            "mean of several."
        ),
    ] = None,
    last: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The mean of the last N, up to the newest or --step.",
        ),
    ] = None,
    model: Annotated[
        str, typer.Option(metavar="NAME", help="The model's name in the checkpoint.")
    ] = "model",
    dtype: Annotated[
        str | None,
        typer.Option(
            metavar="TYPE",
            help="bfloat16, float16, float32 or float64. By default, what it ran in.",
        ),
    ] = None,
    max_shard_size: Annotated[
        str, typer.Option(metavar="SIZE", help="Split larger weights into shards.")
    ] = "5GB",
    original_format: Annotated[
        bool,
        typer.Option(
            "--original-format",
            help="Names and shapes as save_pretrained writes them.",
        ),
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model that is already there.")
    ] = False,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
    target_storage_options: TargetStorageOptions = None,
) -> Exit:
    """Write a model's weights and config as the files that from_pretrained opens."""
    storage, place = open_storage(path, storage_options), Location.parse(target)
    options = parse_options(target_storage_options)
    if options is None and storage.location.is_local:
        options = parse_options(storage_options)
    given = [open_step(storage, step) for step in steps or (None,)]
    from asyncckpt.exporting.pipeline import choose, export_files, export_options

    readers = choose(given, last)
    sources = [{"path": path_of(r), "step": r.manifest.step} for r in readers[::-1]]
    listed = format_truncated(source["step"] for source in sources)
    what = f"the mean of steps {listed}" if len(readers) > 1 else f"step {listed}"
    with progress_bar(what) as progress:
        asked = export_options(dtype, max_shard_size, original_format)
        sizes, notes = export_files(
            readers, target, model, asked, overwrite, options, progress
        )
    if as_json:
        files = [{"path": file, "nbytes": size} for file, size in sizes.items()]
        print_json({**sources[-1], "sources": sources, "files": files, "notes": notes})
        return Exit.FINE
    rows = [(file.rpartition("/")[2], size_text(size)) for file, size in sizes.items()]
    print_table(_COLUMNS, rows)
    say()
    say(f"Exported {model} of {what} to {place}")
    return Exit.FINE
