"""Files that are written as streams, and get their names only once they are whole."""

from __future__ import annotations

import mmap
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import IO

from asyncckpt.errors import CheckpointError, StorageError
from asyncckpt.storage.storage import Storage

_DRAFT = re.compile(r"\.asyncckpt-[0-9a-f]{16}\.part")


class Drafts(ExitStack):
    """Keeps each draft in a temporary file, which a retry can send again."""

    holds_many = False
    """Whether there is space for all files at once. If not, publish after each."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage = storage
        self._files: dict[str, IO[bytes]] = {}
        self._small: set[str] = set()

    @contextmanager
    def create(self, name: str, *, small: bool = False) -> Iterator[IO[bytes]]:
        """A ``small`` file appears atomically on every kind of store."""
        self._small.update([name] if small else ())
        remedy = "Set TMPDIR to a folder with room for one shard."
        with _as_storage_error(f"write a file in {tempfile.gettempdir()}", remedy):
            out = tempfile.TemporaryFile(prefix="asyncckpt-")  # noqa: SIM115
            self.enter_context(out)
            yield out
            out.flush()
        self._files[name] = out

    def publish(self) -> None:
        """Give the drafts their names, durably and in the order of their creation."""
        for name, file in self._files.items():
            if name in self._small:
                self._storage.commit(name, os.pread(file.fileno(), file.tell(), 0))
            else:
                # It is unmapped with its last view, which a stalled request may hold.
                # Retries can share the name, since these bytes never change.
                mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                self._storage.write(name, memoryview(mapping))
                self._storage.confirm({name: len(mapping)})
            file.close()
        self._files.clear()


class _DiskDrafts(Drafts):
    """Keeps each draft beside its final place, under a hidden name."""

    holds_many = True

    @contextmanager
    def create(self, name: str, *, small: bool = False) -> Iterator[IO[bytes]]:
        folder = self._storage.location.path
        path = os.path.join(folder, f".asyncckpt-{secrets.token_hex(8)}.part")
        self.callback(_unlink, path)
        with self._writing():
            os.makedirs(folder, exist_ok=True)
            with open(path, "xb") as out:
                yield out
                out.flush()
                os.fsync(out.fileno())
        self._files[name] = out

    def publish(self) -> None:
        storage = self._storage
        with self._writing():
            for name, file in self._files.items():
                path = (storage.location / name).path
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.replace(file.name, path)
                storage.sync_folder(name.rpartition("/")[0])
        # The drafts of a process that was killed.
        storage.delete(e.name for e in storage.list() if _DRAFT.fullmatch(e.name))

    def _writing(self) -> AbstractContextManager[None]:
        remedy = "Check the folder and its space."
        return _as_storage_error(f"write to {self._storage.location}", remedy)


def open_drafts(storage: Storage) -> Drafts:
    """Use it in a ``with``, which removes the drafts that were not published."""
    return _DiskDrafts(storage) if storage.location.is_local else Drafts(storage)


def _unlink(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)


@contextmanager
def _as_storage_error(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise StorageError(f"Cannot {what}: {error.strerror}. {remedy}") from error
