"""One node's folder for one run. It needs no torch, so the command line can use it."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property
from typing import TypeVar

import psutil
from msgspec import UNSET, Struct

from asyncckpt.errors import DamagedCheckpointError, StorageError, UsageError
from asyncckpt.format import hashes
from asyncckpt.format.manifest import Manifest
from asyncckpt.format.names import MANIFEST, writer_of
from asyncckpt.staging import host_memory
from asyncckpt.storage import Location, NoSuchFile, Storage, for_save
from asyncckpt.storage.catalog import (
    Folder,
    attempts_among,
    has_manifest,
    read_commit,
    remove_checkpoint,
)
from asyncckpt.storage.watchdog import Stalled, Watchdog

_T = TypeVar("_T")

_NAME = re.compile(r"run-[0-9a-f]{16}")
_RUN = "run.txt"  # the run's path, for people
_DURABLE = "durable.txt"  # the identity of the latest commit to the run
_COMPLETE = ".complete"  # in a checkpoint's folder
_MARK = ".seen-"
_MOST_TEXT_BYTES = 1 << 16


class NodeCopy(Struct, frozen=True):
    """What one node has of one local checkpoint."""

    folder: str
    ranks: list[int]  # of which it has any file
    nbytes: int
    is_complete: bool
    manifest_bytes: int  # 0 if it has none
    # The next two are from the manifest, and empty unless that is sound.
    follows: list[str]
    world_size: int


def is_node_folder(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def location_for(tier: Location, run: Location) -> Location:
    return tier / f"run-{hashes.digest(os.fsencode(str(run)))[:16]}"


class NodeFolder:
    """Any rank may write its own files here. Only the node's first rank tidies it."""

    def __init__(self, location: Location, timeout: float) -> None:
        self.location = location
        self.storage = Storage(location, timeout=timeout, is_private=True)

    def refuse_if_not_ours(self) -> None:
        """Raise ``UsageError`` if another user could read or swap the files."""
        with suppress(StorageError):  # A disk that fails is no mistake of the caller's.
            if problem := self._call("check", self._problem):
                raise UsageError(f"{problem}. Give LocalTier a folder of your own.")

    def prepare(self, run: Location) -> None:
        """Make the folder, private to this user, if it is not there."""

        def make() -> None:
            os.makedirs(os.path.dirname(self.location.path), 0o700, exist_ok=True)
            with suppress(FileExistsError):
                os.mkdir(self.location.path, 0o700)
            if problem := self._problem():
                raise StorageError(f"{problem}.")
            os.chmod(self.location.path, 0o700)

        self._call("make", make)
        if not self.run_path():
            self.storage.commit(_RUN, os.fsencode(str(run)))

    def run_path(self) -> str:
        return self._text(_RUN)

    def last_durable(self) -> str:
        return self._text(_DURABLE)

    def note_durable(self, identity: str) -> None:
        if self.last_durable() != identity:
            self.storage.commit(_DURABLE, identity.encode())

    def note_complete(self, name: str) -> None:
        self.storage.write(f"{name}/{_COMPLETE}", memoryview(b""))

    def mark(self, token: str, rank: int) -> None:
        """Show the ranks that see this folder that ``rank`` does too."""
        self.storage.write(f"{_MARK}{token}-{rank}", memoryview(b""))

    def marked_ranks(self, token: str) -> list[int]:
        parts = (entry.name.rpartition("-") for entry in self.storage.list())
        return [int(rank) for start, _, rank in parts if start == _MARK + token]

    def clear_marks(self) -> None:
        self.storage.delete(e.name for e in self.storage.list() if _MARK in e.name)

    def folders(self) -> list[Folder]:
        """The folders of its saves, oldest first."""
        return attempts_among(self.storage.list())

    def look(self, folder: Folder) -> tuple[NodeCopy, Manifest | None]:
        entries = [] if folder.is_link else self.storage.list(folder.name)
        sizes = {entry.name: entry.size for entry in entries}
        commit = read_commit(self.storage, folder)
        found = commit and commit.found
        is_sound = isinstance(found, Manifest) and found.folder == folder.name
        manifest = commit.manifest if commit and is_sound else None
        held = NodeCopy(
            folder.name,
            sorted({rank for name in sizes if (rank := writer_of(name)) is not None}),
            sum(sizes.values()),
            _COMPLETE in sizes,
            sizes.get(MANIFEST, 0),
            manifest.follows if manifest and manifest.follows is not UNSET else [],
            manifest.world_size if manifest else 0,
        )
        return held, manifest

    def is_in_use(self, name: str) -> bool:
        """Whether a save is still writing the folder, or uploading from it."""
        return for_save.writer_of(self.storage, name) == "alive"

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            if not self.is_in_use(name):
                remove_checkpoint(self.storage, name)

    def delete(self) -> None:
        assert self.location.parent
        self.storage.at(self.location.parent).remove_folder(self.location.name)

    def prune(self, spared: str | None = None, only: str | None = None) -> None:
        """Keep the newest, the newest that is complete, and those in use.

        With ``only``, no other folder is deleted, since a save may be beginning.
        """
        folders = self.folders()
        committed = [f.name for f in folders if has_manifest(self.storage, f)]
        complete = [name for name in committed if self._has(f"{name}/{_COMPLETE}")]
        kept = *committed[-1:], *complete[-1:], spared
        self.remove(
            [f.name for f in folders if f.name not in kept and only in (None, f.name)]
        )

    def free_and_used(self) -> tuple[int, int]:
        """The bytes that may still be written, and those that its saves take now."""
        status = self._call("measure", lambda: os.statvfs(self.location.path))
        free = status.f_bavail * status.f_frsize
        # A tmpfs may be larger than the job's memory, and filling it ends the job.
        if self.is_in_memory:
            free = min(free, host_memory.usable())
        listings = (self.storage.list(folder.name) for folder in self.folders())
        return free, sum(entry.size for entries in listings for entry in entries)

    @cached_property
    def is_in_memory(self) -> bool:
        path = self.location.path + "/"
        types = {m.mountpoint: m.fstype for m in psutil.disk_partitions(all=True)}
        above = (point for point in types if path.startswith(point.rstrip("/") + "/"))
        return types.get(max(above, key=len, default="")) in ("tmpfs", "ramfs")

    def _problem(self) -> str:
        own = self.location.path
        for path, owners in (os.path.dirname(own), (0,)), (own, ()):
            try:
                status = os.lstat(path)
            except FileNotFoundError:
                break
            except NotADirectoryError:
                return f"A part of {path} is a file"
            if not stat.S_ISDIR(status.st_mode):
                return f"{path} is not a folder"
            if status.st_uid not in (os.geteuid(), *owners):
                return f"{path} belongs to another user (number {status.st_uid})"
        return ""

    def _has(self, name: str) -> bool:
        with suppress(NoSuchFile, DamagedCheckpointError):
            self.storage.read(name, 0)
            return True
        return False

    def _text(self, name: str) -> str:
        with suppress(NoSuchFile, DamagedCheckpointError):
            return os.fsdecode(self.storage.read(name, _MOST_TEXT_BYTES))
        return ""

    def _call(self, what: str, call: Callable[[], _T]) -> _T:
        """Make system calls with a deadline, as `Storage` does."""
        try:
            return Watchdog(self.storage.timeout).run(lambda _: call())
        except StorageError:
            raise
        except (OSError, Stalled) as error:
            cause = getattr(error, "strerror", None) or "the disk does not answer"
            raise StorageError(f"Cannot {what} {self.location}: {cause}.") from error
