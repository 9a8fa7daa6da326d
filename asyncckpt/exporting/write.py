"""Writes an export's files in place of an old one's. A failure leaves none of them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import IO

from asyncckpt.exporting.changes import record_changes
from asyncckpt.exporting.elements import Elements
from asyncckpt.exporting.plan import ExportedFile
from asyncckpt.exporting.target import Target
from asyncckpt.interrupts import always, finishes_cleanup
from asyncckpt.load.verify import ByteCount, Progress
from asyncckpt.storage.drafts import open_drafts

_FLUSH_BYTES = 16 << 20


@finishes_cleanup
def write_files(
    target: Target,
    elements: Elements,
    complete_checks: Callable[[], list[str]],
    progress: Progress | None,
) -> list[str]:
    """Return the notes of ``complete_checks``, which runs once all has been read."""
    storage, files = target.storage, target.files_to_write()
    count = ByteCount(sum(file.size for file in files), progress)
    changes, notes = record_changes(storage, (file.name for file in files)), None
    old = target.old_files()
    with always(changes.undo):
        with open_drafts(storage) as drafts:
            batches = [files] if drafts.holds_many else _one_shard_each(files)
            for at, batch in enumerate(batches, 1):
                for file in batch:
                    with drafts.create(file.name, small=not file.entries) as out:
                        count.add(out.write(file.head))
                        _fill(out, elements.of(file.entries), count, drafts.holds_many)
                names, later = [file.name for file in batch], batches[at:]
                if notes is None and not (later and set(old).isdisjoint(names)):
                    # The old export must go now, so first rule out damage in the rest.
                    for file in (file for each in later for file in each):
                        for _ in elements.of(file.entries):
                            pass
                    notes = complete_checks()
                    old = target.old_files(but=changes.created)
                    if storage.is_bucket and old == [files[-1].name]:
                        names.pop()  # One request swaps it, so either is there, whole.
                    else:
                        changes.remove_old(old)
                changes.created += names
                drafts.publish()
        changes.keep()
    return notes or []


def _one_shard_each(files: Sequence[ExportedFile]) -> list[list[ExportedFile]]:
    """Small files wait for the next shard, or for the end."""
    batches: list[list[ExportedFile]] = [[]]
    for file in files:
        batches[-1].append(file)
        if file.entries and file is not files[-1]:
            batches.append([])
    return batches


def _fill(
    out: IO[bytes], parts: Iterable[memoryview], count: ByteCount, is_kept: bool
) -> None:
    unflushed = 0
    for part in parts:
        count.add(written := out.write(part))
        unflushed += written
        if is_kept and unflushed >= _FLUSH_BYTES and sys.platform == "linux":
            # This starts the disk's work now, which would else wait for the last fsync.
            os.posix_fadvise(out.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            unflushed = 0
