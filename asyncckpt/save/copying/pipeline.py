"""One copy, from the choice of its folder to its commit, in the order it runs.

A copy is a save like any other, and so begins a lineage. That lineage follows from
what is copied. So a run shows whether it has had this copy already, even once a job
has resumed from it and retention has deleted it.
"""

from __future__ import annotations

import secrets
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, Protocol

from asyncckpt.errors import (
    CheckpointError,
    CommitUnknownError,
    DamagedCheckpointError,
    StorageError,
)
from asyncckpt.format import hashes
from asyncckpt.format.manifest import Manifest, decode_manifest
from asyncckpt.format.names import MANIFEST, Attempt
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.verify import Progress, verify
from asyncckpt.save.copying.imported import ImportedFiles
from asyncckpt.save.copying.ours import OurFiles
from asyncckpt.storage import NoSuchFile, ShortRead, Storage
from asyncckpt.storage.catalog import (
    Commit,
    Folder,
    attempts_among,
    find_folders,
    folder_of,
    has_manifest,
    listed_damage,
    newest_first,
    next_serial,
    read_commit,
    remove_checkpoint,
)
from asyncckpt.storage.for_save import SaveStorage, writer_of

_CLEAN_UP_SECONDS = 10.0  # The store may be the very thing that failed.

# Begins a stage of the work, given its name.
ProgressBars = Callable[[str], AbstractContextManager[Progress | None]]


class Copyable(Protocol):
    """What is copied."""

    notes: list[str]  # on what could not be checked

    def fingerprint(self) -> str:
        """Return a text that is the same wherever this checkpoint lies."""

    def resembles(self, manifest: Manifest) -> bool:
        """Whether one in the copy's lineage is a copy, and not a job's own save."""

    def equals(self, copy: Manifest, progress: Progress | None) -> bool:
        """Whether that copy has these very bytes, which a fingerprint may not prove."""

    def write(self, target: SaveStorage, progress: Progress | None) -> bytes:
        """Write all but the manifest, and return that."""


@dataclass(frozen=True)
class Copied:
    """``commit`` is the copy. If it was ``resumed``, it is the latest save since."""

    state: Literal["copied", "present", "resumed"]
    commit: Commit
    notes: list[str] = field(default_factory=list)


def copy_checkpoint(
    source: CheckpointSource, run: Storage, stages: ProgressBars
) -> Copied:
    step = source.manifest.step
    original = OurFiles(source) if isinstance(source, Reader) else ImportedFiles(source)

    # 1. Find the copy's lineage. If the run has had this copy, there is nothing to do.
    folders = find_folders(run)
    lineage, earlier = _find_earlier(original, step, run, folders, stages)
    if earlier:
        return earlier
    _clear_killed(run, folders, lineage)
    before = next(newest_first(run), None)

    # 2. Name the folder as a save would, which makes it the run's newest.
    serial = next_serial(find_folders(run))
    attempt = Attempt(step, serial, lineage, secrets.token_hex(4))
    run.check_can_commit()
    may_be_committed = False
    try:
        with SaveStorage(run, attempt, []) as target:
            # 3. Read and check the source, and write the files.
            target.lock()
            with stages("copying") as progress:
                encoded = original.write(target, progress)
            target.sync_folder(attempt.folder)

            # 4. Read them back.
            commit = Commit(folder_of(attempt), decode_manifest(encoded))
            with stages("checking") as progress:
                _read_back(run, commit, progress)

            # 5. Write the manifest. That is the commit.
            may_be_committed = True
            try:
                target.commit(commit.folder.file(MANIFEST), encoded)
            except StorageError as error:
                may_be_committed = isinstance(error, CommitUnknownError)
                raise
    except BaseException:
        if not may_be_committed:
            _discard(run, attempt)
        raise
    _confirm(run, commit)
    return Copied("copied", commit, original.notes + _place_notes(run, commit, before))


def _find_earlier(
    original: Copyable,
    step: int,
    run: Storage,
    folders: list[Folder],
    stages: ProgressBars,
) -> tuple[str, Copied | None]:
    fingerprint = original.fingerprint()
    for number in count():
        lineage = hashes.digest(f"{fingerprint} {number}".encode())[:8]
        read = (read_commit(run, folder) for folder in _of_lineage(folders, lineage))
        commits = list(filter(None, read))
        readable = [c for c in commits if isinstance(c.found, Manifest)]
        copies = [c for c in readable if original.resembles(c.manifest)]
        if copies:
            with stages("comparing") as progress:
                if not original.equals(copies[-1].manifest, progress):
                    continue
        # A new copy would be the run's newest, and so undo the work of such a job.
        if any(c.step != step for c in commits) or len(copies) < len(readable):
            return lineage, Copied("resumed", commits[-1])
        if copies:
            with stages("checking") as progress:
                if not _damage(run, copies[-1], progress):
                    notes = original.notes + _place_notes(run, copies[-1], None)
                    return lineage, Copied("present", copies[-1], notes)
        break
    return lineage, None


def _of_lineage(folders: list[Folder], lineage: str) -> list[Folder]:
    return [f for f in folders if f.saved_as and f.saved_as.lineage == lineage]


def _clear_killed(run: Storage, folders: list[Folder], lineage: str) -> None:
    """Delete what earlier attempts at this copy left, if a lock proves them dead."""
    for folder in _of_lineage(folders, lineage):
        if writer_of(run, folder.name) == "dead" and not has_manifest(run, folder):
            run.remove_folder(folder.name)


def _damage(run: Storage, commit: Commit, progress: Progress | None) -> str | None:
    try:
        verify(Reader(run, commit.folder, commit.manifest), progress)
    except (DamagedCheckpointError, NoSuchFile, ShortRead) as error:
        return str(error).rstrip(".")
    return None


def _read_back(run: Storage, commit: Commit, progress: Progress | None) -> None:
    if damage := _damage(run, commit, progress):
        raise StorageError(
            f"{run.location} does not give back what was written to it, so the copy "
            f"is not committed: {damage}. Check the store, and that nothing else "
            "deletes from it."
        )
    if commit.folder not in attempts_among(run.list()):
        raise StorageError(
            f"The store does not list {commit.folder.name} in {run.location}, so a "
            "load would not find it, and it is not committed. On MinIO, an object "
            "with the run's own name does that: delete it, or choose another path."
        )


def _discard(run: Storage, attempt: Attempt) -> None:
    impatient = run.at(run.location)
    impatient.timeout = min(run.timeout, _CLEAN_UP_SECONDS)
    with suppress(CheckpointError):
        impatient.remove_folder(attempt.folder)


def _confirm(run: Storage, commit: Commit) -> None:
    """Take the commit back if its files were deleted while it was on its way."""
    try:
        entries = run.list(commit.folder.name)
    except StorageError:
        return  # It is durable, and was whole a moment ago.
    if damage := listed_damage(commit.manifest, entries):
        remove_checkpoint(run, commit.folder.name)
        raise StorageError(
            f"Another process has deleted files of the copy in {run.location}, so it "
            f"is not committed: {damage}. Copy it again."
        )


def _place_notes(run: Storage, copy: Commit, before: Commit | None) -> list[str]:
    """Say what a ``load()`` of the run takes now, unless that is plain."""
    with suppress(CheckpointError):
        newest = next(newest_first(run), copy)
        if newest.folder.name != copy.folder.name:
            return [
                f"load() takes {newest.folder.name}, which was saved there later. To "
                "load the copy, pass its path."
            ]
    if before is None:
        return []
    return [
        f"load() now takes the copy in place of {before.folder.name}. A job that "
        "resumes from it never deletes the checkpoints that were there."
    ]
