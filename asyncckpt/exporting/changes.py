"""What an export has changed in its target, so that a failure can take it back."""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress

from asyncckpt.errors import CheckpointError, StorageError, format_truncated
from asyncckpt.log import logger
from asyncckpt.storage import Location, Storage

_SHARD = re.compile(r"-\d+-of-\d+\.")
_SET_ASIDE = re.compile(r"\.asyncckpt-[0-9a-f]{16}\.old")
_UNRENAMED = re.compile(r"\.[0-9a-f]{16}\.tmp")  # a small file on a file server
_CLEAN_UP_SECONDS = 10.0  # The store may be the very thing that failed.


class Changes:
    """Records each change before it is made. ``undo`` is harmless if it runs again."""

    def __init__(self, storage: Storage, names: Iterable[str]) -> None:
        self._storage = storage
        self.created: list[str] = []
        self._has_removed = False
        places = {storage.location / name.rpartition("/")[0] for name in names}
        absent = {folder for place in places for folder in self._absent(place)}
        self._folders = sorted(absent, key=lambda folder: -len(folder.path))

    def remove_old(self, names: list[str]) -> None:
        """Remove an old export, beginning with the file that makes it loadable."""
        first = [n for n in names if ".safetensors" in n and not _SHARD.search(n)]
        self._remove(first)
        self._remove([name for name in names if name not in first])

    def keep(self) -> None:
        self._forget()

    def undo(self) -> None:
        storage = self._storage
        if self.created or self._folders:
            storage = storage.at(storage.location)
            storage.timeout = min(storage.timeout, _CLEAN_UP_SECONDS)
        try:
            storage.delete(self.created[-1:])  # which may be what makes it loadable
            storage.delete(self.created[:-1])
            if self.created and not storage.is_bucket:
                names = (entry.name for entry in storage.list())
                storage.delete(filter(_UNRENAMED.fullmatch, names))
        except CheckpointError as error:
            left = format_truncated(self.created, 4)
            logger.warning("%s The failed export may have left %s.", error, left)
        else:
            for folder in self._folders:
                with suppress(CheckpointError):
                    if folder.parent and not storage.at(folder).list():
                        storage.at(folder.parent).remove_folder(folder.name)
        if self._has_removed:
            logger.warning(
                "The export failed after it had begun to replace the model in %s, so "
                "that is gone. Export again.",
                storage.location,
            )
        self._forget()

    def _forget(self) -> None:
        self.created, self._folders, self._has_removed = [], [], False

    def _remove(self, names: list[str]) -> None:
        self._has_removed |= bool(names)
        self._storage.delete(names)

    def _absent(self, place: Location) -> list[Location]:
        """Return the folders that a write into ``place`` would make."""
        found = []
        with suppress(StorageError):  # What cannot be listed is left alone.
            while not self._storage.is_bucket and (above := place.parent):
                if self._exists(place, above):
                    break
                found.append(place)
                place = above
        return found

    def _exists(self, place: Location, above: Location) -> bool:
        return any(e.name == place.name for e in self._storage.at(above).list())


class _DiskChanges(Changes):
    """An old model is only renamed, and so can be put back."""

    def __init__(self, storage: Storage, names: Iterable[str]) -> None:
        super().__init__(storage, names)
        self._aside: list[tuple[str, str]] = []  # each hidden path, with its own

    def keep(self) -> None:
        # One assignment, or an interrupt could remove the new and not restore the old.
        vars(self).update(created=[], _folders=[], _aside=[])
        storage = self._storage
        with suppress(StorageError):  # The next export clears them, as after a kill.
            names = (entry.name for entry in storage.list())
            storage.delete(filter(_SET_ASIDE.fullmatch, names))

    def undo(self) -> None:
        while self.created:
            with suppress(OSError):
                os.unlink(self._path(self.created[-1]))
            self.created.pop()
        for hidden, path in reversed(self._aside):
            try:
                if os.path.lexists(hidden):
                    os.replace(hidden, path)
            except OSError as error:
                logger.warning(
                    "The old %s could not be put back (%s). It is now %s.",
                    *(path, error.strerror, hidden),
                )
        for folder in self._folders:
            with suppress(OSError):  # Someone else has put a file there.
                os.rmdir(folder.path)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            hidden = self._path(f".asyncckpt-{secrets.token_hex(8)}.old")
            self._aside.append((hidden, self._path(name)))
            try:
                with suppress(FileNotFoundError):
                    os.replace(self._path(name), hidden)
            except OSError as error:
                raise StorageError(
                    f"Cannot replace {self._path(name)}: {error.strerror}. Check the "
                    "folder, or choose another target."
                ) from error
        if names:
            self._storage.sync_folder("")

    def _exists(self, place: Location, above: Location) -> bool:
        return os.path.lexists(place.path)

    def _path(self, name: str) -> str:
        return (self._storage.location / name).path


def record_changes(storage: Storage, names: Iterable[str]) -> Changes:
    """Begin the record, before any of the files called ``names`` is written."""
    return (_DiskChanges if storage.location.is_local else Changes)(storage, names)
