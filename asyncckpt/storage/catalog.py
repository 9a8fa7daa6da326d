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
from asyncckpt.storage.backend import NoSuchFile
from asyncckpt.storage.location import Location
from asyncckpt.storage.parallel import in_parallel
from asyncckpt.storage.storage import Storage

_PROBE_BYTES = 4096
_LAST = 1 << 63  # the serial of a renamed folder whose manifest cannot be read
_T = TypeVar("_T")

# Whoever in this process proves a checkpoint damaged, retention must not count on it.
found_damaged: set[Location] = set()


@dataclass(frozen=True)
class Folder:
    """A folder that may hold a checkpoint. The name ``""`` is the location itself."""

    name: str
    serial: int
    attempt: Attempt | None = None  # None if it no longer bears the name we gave it
    is_link: bool = False  # never followed: it may lead anywhere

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


def find_folders(storage: Storage) -> list[Folder]:
    """Committed or not, in the order of their serial numbers."""
    entries = storage.list()
    folders, others = [], []
    for entry in entries:
        attempt = Attempt.parse(entry.name)
        if attempt and (entry.is_folder or entry.is_link):
            folders.append(Folder(entry.name, attempt.serial, attempt, entry.is_link))
        elif entry.is_folder and not entry.is_link:
            others.append(entry.name)
    files = {entry.name for entry in entries if not entry.is_folder}
    if not folders and (
        any(map(is_rank_file, files)) or (MANIFEST in files and _is_ours(storage, ""))
    ):
        return [Folder("", 0)]
    renamed = in_parallel(
        lambda name: _probe(storage, name), others, storage.concurrency
    )
    folders += filter(None, renamed)
    return sorted(folders, key=lambda f: (f.serial, f.attempt is not None, f.name))


def next_serial(folders: list[Folder]) -> int:
    return max((f.serial for f in folders if f.serial != _LAST), default=0) + 1


def read_commit(storage: Storage, folder: Folder) -> Commit | None:
    """None if the folder has no manifest. A fault of the store is raised."""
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
    """One bad read proves no damage: the bytes may have changed on their way here."""
    with suppress(DamagedCheckpointError):
        return read()
    return read()


def newest_first(storage: Storage, step: int | None = None) -> Iterator[Commit]:
    """All, or those of ``step``. Reads no manifest before it is needed."""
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


def all_commits(storage: Storage) -> list[Commit]:
    """Oldest first."""
    return map_commits(storage, lambda commit: commit)


def map_commits(storage: Storage, digest: Callable[[Commit], _T | None]) -> list[_T]:
    """What ``digest`` makes of each, oldest first. Few manifests are held at a time."""

    def look(folder: Folder) -> _T | None:
        commit = read_commit(storage, folder)
        return digest(commit) if commit else None

    found = in_parallel(look, find_folders(storage), storage.concurrency)
    return [item for item in found if item is not None]


def damaged(
    storage: Storage, folder: Folder, cause: Exception
) -> DamagedCheckpointError:
    """Note the damage, and return the error to raise for it."""
    found_damaged.add(storage.location / folder.name)
    text = f"The checkpoint {storage.location / folder.name} is damaged: "
    return DamagedCheckpointError(f"{text}{str(cause).removeprefix(text).rstrip('.')}.")


def _uncommitted(storage: Storage) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"{storage.location} has no {MANIFEST}: that save never committed, or a copy "
        "of it was cut short. Give the run's folder, to get its newest checkpoint."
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
    return Folder(
        name, commit.found.serial if isinstance(commit.found, Manifest) else _LAST
    )
