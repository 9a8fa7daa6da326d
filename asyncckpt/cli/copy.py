"""``asyncckpt copy``."""

from __future__ import annotations

from typing import Annotated

import typer

from asyncckpt.cli.metadata import plain_metadata
from asyncckpt.cli.options import (
    AsJson,
    Step,
    StorageOptions,
    TargetStorageOptions,
    is_foreign,
    open_storage,
    parse_options,
    path_of,
)
from asyncckpt.cli.output import Exit, print_json, progress_bar, say, tell
from asyncckpt.load.checkpoint import open_step
from asyncckpt.load.sources.omissions import reader_notes, require_whole
from asyncckpt.log import size_text
from asyncckpt.save.copying.pipeline import copy_checkpoint
from asyncckpt.save.copying.target import check_target
from asyncckpt.storage import Location, Storage


def copy(
    source: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="A run or one checkpoint, ours or another tool's: path or URL.",
        ),
    ],
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A run, new or not: folder or URL.")
    ],
    step: Step = None,
    as_json: AsJson = False,
    storage_options: StorageOptions = None,
    target_storage_options: TargetStorageOptions = None,
) -> Exit:
    """Copy one checkpoint into a run, as a verified checkpoint of ours."""
    storage, place = open_storage(source, storage_options), Location.parse(target)
    options = parse_options(target_storage_options)
    run = storage.for_reading(place) if options is None else Storage(place, options)
    reader = open_step(storage, step)
    with reader.naming_damage():
        plain_metadata(reader.manifest)
        notes = reader_notes(reader)
        listed = reader.manifest.components.items()
        trained = [name for name, each in listed if each.kind in ("model", "optimizer")]
        require_whole(reader, trained, "copy")
    check_target(run, reader, storage.location)
    done = copy_checkpoint(reader, run, progress_bar)
    manifest, path = reader.manifest, str(place / done.commit.folder.name)
    notes += done.notes
    if is_foreign(reader) and "trainer_state" in manifest.components:
        notes.append(
            "Only what a load restores is in the copy. Keep the folder's other files, "
            "such as a tokenizer or what callbacks wrote."
        )
    if as_json:
        print_json(
            {
                "source": path_of(reader),
                "path": path,
                "state": done.state,
                "step": done.commit.step,
                "nbytes": manifest.nbytes,
                "notes": notes,
            }
        )
        return Exit.FINE
    what = f"step {manifest.step} ({size_text(manifest.nbytes)})"
    if done.state == "copied":
        say(f"Copied and verified {what}: {path}")
    elif done.state == "present":
        say(f"A sound copy of {what} is there already: {path}")
    else:
        say(
            f"Nothing was copied. A job has resumed from an earlier copy of {what}, "
            f"and has saved step {done.commit.step}: {path}"
        )
    for note in notes:
        tell(f"note: {note}")
    return Exit.FINE
