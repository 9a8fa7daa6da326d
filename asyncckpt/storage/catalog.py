"""Which checkpoints a run's folder holds. One exists when its manifest does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from asyncckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    NewerFormatError,
    StorageError,
)
from asyncckpt.format.limits import MAX_JSON_BYTES
from asyncckpt.format.manifest import Manifest, decode_manifest, looks_like_manifest
from asyncckpt.format.names import MANIFEST, Attempt, is_rank_file
from asyncckpt.log import logger
from asyncckpt.storage.backend import Entry, NoSuchFile
from asyncckpt.storage.location import Location
from asyncckpt.storage.storage import Storage
from asyncckpt.threads import in_parallel

_PROBE_BYTES = 4096
_LAST = 1 << 63  # the serial of a renamed folder whose manifest cannot be read
_T = TypeVar("_T")

# The checkpoints that any reader in this process has proved damaged. Retention does not
# count them.
found_damaged: set[Location] = set()


class CheckpointGone(CheckpointNotFoundError):
    """It was there when the reader opened it. The name is not public."""


@dataclass(frozen=True)
class Folder:
    """A folder that may hold a checkpoint. The name ``""`` is the location itself."""

    name: str
    serial: int
    attempt: Attempt | None = None  # None if it no longer bears the name we gave it
    is_link: bool = False  # never followed: it may lead anywhere
    renamed_from: Attempt | None = None

    @property
    def saved_as(self) -> Attempt | None:
        """The save that made it, whatever it is called today."""
        return self.attempt or self.renamed_from

    @property
    def order(self) -> tuple[int, bool, int, str]:
        """The sort key, oldest first: by serial, and then by step."""
        attempt = self.attempt
        return self.serial, bool(attempt), attempt.step if attempt else 0, self.name

    def file(self, name: str) -> str:
        return f"{self.name}/{name}" if self.name else name


@dataclass(frozen=True)
class Commit:
    """A folder with a manifest, or with the reason why that cannot be read."""

    folder: Folder
    found: Manifest | CheckpointError

    @property
    def manifest(self) -> Manifest:
        if isinstance(self.found, CheckpointError):
            raise self.found
        return self.found

    @property
    def step(self) -> int | None:
        if isinstance(self.found, Manifest):
            return self.found.step
        return self.folder.attempt.step if self.folder.attempt else None

    @property
    def lineage(self) -> str | None:
        if isinstance(self.found, Manifest):
            return self.found.lineage
        return self.folder.attempt.lineage if self.folder.attempt else None


def folder_of(attempt: Attempt) -> Folder:
    return Folder(attempt.folder, attempt.serial, attempt)


def find_folders(storage: Storage) -> list[Folder]:
    """Return the folders of all saves, committed or not, oldest first."""
    entries = storage.list()
    folders = attempts_among(entries)
    others = [
        entry.name
        for entry in entries
        if entry.is_folder and not (entry.is_link or Attempt.parse(entry.name))
    ]
    files = {entry.name for entry in entries if not entry.is_folder}
    if not folders and (
        any(map(is_rank_file, files)) or (MANIFEST in files and _is_ours(storage, ""))
    ):
        return [Folder("", 0)]
    renamed = in_parallel(
        lambda name: _probe(storage, name), others, storage.concurrency
    )
    folders += filter(None, renamed)
    return sorted(folders, key=lambda folder: folder.order)


def attempts_among(entries: list[Entry]) -> list[Folder]:
    """The folders that still bear the name that a save gave them, oldest first."""
    folders = [
        Folder(entry.name, attempt.serial, attempt, entry.is_link)
        for entry in entries
        if (entry.is_folder or entry.is_link) and (attempt := Attempt.parse(entry.name))
    ]
    return sorted(folders, key=lambda folder: folder.order)


def next_serial(folders: list[Folder]) -> int:
    return max((f.serial for f in folders if f.serial != _LAST), default=0) + 1


def has_manifest(storage: Storage, folder: Folder) -> bool:
    """Whether the folder is committed, soundly or not. It reads a single byte."""
    try:
        if not folder.is_link:
            storage.read(folder.file(MANIFEST), 0)
    except NoSuchFile:
        return False
    except DamagedCheckpointError:
        pass
    except StorageError as error:
        if not _is_denied(error):  # Another user's folder may well hold a manifest.
            raise
    return True


def read_commit(storage: Storage, folder: Folder) -> Commit | None:
    """Return None if the folder has no manifest. A fault of the store is raised."""
    try:
        if folder.is_link:
            raise DamagedCheckpointError(
                "it is a symbolic link, and those are not followed. If you trust it, "
                "pass its own path to load"
            )
        name = folder.file(MANIFEST)
        return Commit(
            folder,
            rereading(lambda: decode_manifest(storage.read(name, MAX_JSON_BYTES))),
        )
    except NoSuchFile:
        return None
    except DamagedCheckpointError as error:
        return Commit(folder, damaged(storage, folder, error))
    except NewerFormatError as error:
        return Commit(
            folder, NewerFormatError(f"{storage.location / folder.name}: {error}")
        )


def rereading(read: Callable[[], _T]) -> _T:
    """Call ``read`` again if it finds damage, which may have happened in transit."""
    with suppress(DamagedCheckpointError):
        return read()
    return read()


def newest_first(storage: Storage, step: int | None = None) -> Iterator[Commit]:
    """Yield all commits, or those of ``step``. Each manifest is read only on demand."""
    before: list[Folder] = []
    # A running job may commit one and prune another between two reads. So the run is
    # empty only if two passes over the same folders find nothing.
    while folders := find_folders(storage):
        found = False
        for folder in reversed(folders):
            if step is not None and folder.attempt and folder.attempt.step != step:
                continue
            if commit := read_commit(storage, folder):
                if step in (None, commit.step) or not (folder.name or commit.lineage):
                    found = True
                    yield commit
            elif not folder.name:
                raise _uncommitted(storage)
        if found or folders == before:
            return
        before = folders


def last_finite_hint(storage: Storage, lineage: str) -> str:
    """A sentence that names the lineage's newest checkpoint with finite weights."""
    hint = None
    try:
        for folder in reversed(find_folders(storage)):
            if not (folder.saved_as and folder.saved_as.lineage == lineage):
                continue
            commit = read_commit(storage, folder)
            if not (commit and isinstance(commit.found, Manifest)):
                continue
            which = f"step {commit.step}, at {storage.location / folder.name}"
            if commit.found.finite:
                return f"The last checkpoint with finite weights is {which}."
            if commit.found.finite is None and hint is None:
                hint = (
                    f"The last checkpoint that may have finite weights is {which}. "
                    "`asyncckpt verify` checks them."
                )
    except StorageError as error:
        return f"The last checkpoint with finite weights could not be sought: {error}"
    return hint or "This job has no checkpoint with finite weights."


def all_commits(storage: Storage) -> list[Commit]:
    """Return every commit, oldest first."""
    return map_commits(storage, lambda commit: commit)


def map_commits(storage: Storage, digest: Callable[[Commit], _T | None]) -> list[_T]:
    """What ``digest`` makes of each, oldest first. Few manifests are held at a time."""

    def look(folder: Folder) -> _T | None:
        commit = read_commit(storage, folder)
        return digest(commit) if commit else None

    found = in_parallel(look, find_folders(storage), storage.concurrency)
    return [item for item in found if item is not None]


def listed_damage(manifest: Manifest, entries: list[Entry]) -> str | None:
    """The damage that a listing of a checkpoint's folder alone shows."""
    sizes = {entry.name: entry.size for entry in entries}
    for index in manifest.indexes:
        if sizes.get(index.name) != index.size:
            return f"{index.name} is missing or has the wrong size"
    stored = sum(size for name, size in sizes.items() if name.endswith(".safetensors"))
    return "a shard is missing or cut short" if stored < manifest.nbytes else None


def remove_checkpoint(storage: Storage, name: str) -> None:
    """Delete a save's folder, committed or not."""
    # The manifest first, and durably: half a checkpoint must never look committed.
    # One that is gone already may still lack its fsync.
    storage.delete([f"{name}/{MANIFEST}"])
    storage.remove_folder(name)
    logger.debug("Deleted %s", storage.location / name)


def damaged(
    storage: Storage, folder: Folder, cause: Exception
) -> DamagedCheckpointError:
    """Note the damage, and return the error to raise for it."""
    found_damaged.add(storage.location / folder.name)
    text = f"The checkpoint {storage.location / folder.name} is damaged: "
    return DamagedCheckpointError(f"{text}{str(cause).removeprefix(text).rstrip('.')}.")


def gone(storage: Storage, folder: Folder, *, is_ours: bool = True) -> CheckpointGone:
    """Return the error for a checkpoint that has vanished under its reader."""
    return CheckpointGone(
        f"The checkpoint {storage.location / folder.name} was deleted, moved or "
        f"replaced after it had been opened. {pruning_hint(is_ours=is_ours)}"
    )


def pruning_hint(*, is_ours: bool = True) -> str:
    if is_ours:
        return (
            "Most likely a running job has pruned it. To keep one while you read it, "
            "first rename its folder, which retention then leaves alone, or `asyncckpt "
            "copy` it elsewhere. Or have the job keep more, by keep_last or keep_every."
        )
    return (
        "Most likely a running job has pruned it, as under save_total_limit. To keep "
        "one while you read it, first move it out of the run's folder, or `asyncckpt "
        "copy` it elsewhere."
    )


def _uncommitted(storage: Storage) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"{storage.location} has no {MANIFEST}: that save never committed, or it is "
        "being pruned, or a copy of it was cut short. Give the run's folder, to get "
        "its newest checkpoint."
    )


def _is_ours(storage: Storage, name: str) -> bool:
    """Whether the folder has a manifest of ours, however damaged."""
    try:
        with suppress(DamagedCheckpointError):
            start = storage.read(Folder(name, 0).file(MANIFEST), _PROBE_BYTES)
            if looks_like_manifest(start):
                return True
        return any(is_rank_file(entry.name) for entry in storage.list(name))
    except NoSuchFile:
        return False
    except StorageError as error:
        # Such as lost+found. Any other fault might hide the newest checkpoint.
        if name and storage.location.is_local and _is_denied(error):
            return False
        raise


def _is_denied(error: StorageError) -> bool:
    return isinstance(error.__cause__, PermissionError)


def _probe(storage: Storage, name: str) -> Folder | None:
    if not _is_ours(storage, name):
        return None
    commit = read_commit(storage, Folder(name, 0))
    if commit is None:
        return None
    if not isinstance(found := commit.found, Manifest):
        return Folder(name, _LAST)
    return Folder(name, found.serial, renamed_from=Attempt.parse(found.folder))
