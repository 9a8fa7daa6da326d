"""Any other fsspec filesystem, through the few calls that all of them have."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import fsspec

from asyncckpt.errors import MissingDependencyError
from asyncckpt.storage.backend import Backend, Entry, Fault, no_such_file, short_read
from asyncckpt.storage.foreign import foreign_errors
from asyncckpt.storage.location import Location
from asyncckpt.storage.watch import Watch

_CHUNK = 8 * 1024 * 1024
_REMEDY = "Check the URL, storage_options and the store."


class GenericBackend(Backend):
    """``rename`` names the filesystem's atomic rename, where ``mv`` is not it."""

    def __init__(
        self, root: Location, options: Mapping[str, Any], rename: str | None = None
    ) -> None:
        try:
            self._class = fsspec.get_filesystem_class(root.protocol)
        except ImportError as error:
            raise MissingDependencyError(
                f"{root.protocol}:// needs a package that is not installed: {error}"
            ) from error
        self._root = root
        self._options = options
        self._instance: Any = None
        self._lock = threading.Lock()
        # Asynchronous filesystems are object stores, where one upload is atomic. The
        # others may share one session, as FTP and SFTP do.
        is_object_store = self._class.async_impl
        self.concurrency = 8 if is_object_store else 1
        # The inherited mv copies, and takes "[" and "*" for patterns.
        renames = self._class.mv is not fsspec.AbstractFileSystem.mv
        self._rename = rename or ("mv" if renames and not is_object_store else None)

    def write(self, file: Location, data: memoryview, watch: Watch) -> None:
        with self._filesystem() as fs:
            path = self._make_parent(fs, file)
            # A failure may publish part of the file, under a name never acknowledged.
            with fs.open(path, "wb") as stream:
                for start in range(0, len(data), _CHUNK):
                    # A copy, since the filesystem may keep what it is given.
                    stream.write(bytes(data[start : start + _CHUNK]))
                    watch.moved()
            _check_size(fs, path, len(data))

    def commit(self, file: Location, data: bytes, watch: Watch) -> None:
        with self._filesystem() as fs:
            path = self._make_parent(fs, file)
            draft = f"{path.rpartition('/')[0]}/.{secrets.token_hex(8)}.tmp"
            if self._rename:
                fs.pipe_file(draft, data)
                _check_size(fs, draft, len(data))
        watch.check()
        with self._filesystem(unclear=True) as fs:
            if self._rename:
                getattr(fs, self._rename)(draft, path)
            else:
                fs.pipe_file(path, data)
            _check_size(fs, path, len(data), unclear=True)

    def read_into(
        self, file: Location, offset: int, out: memoryview, watch: Watch
    ) -> None:
        with self._filesystem() as fs, self._proving_absence(fs, file) as path:
            if fs.info(path)["size"] < offset + len(out):
                raise short_read(file, offset + len(out))
            for start in range(0, len(out), _CHUNK):
                part = out[start : start + _CHUNK]
                part[:] = _fetch(fs, path, offset + start, len(part), watch)

    def read(self, file: Location, count: int, watch: Watch) -> bytes:
        with self._filesystem() as fs, self._proving_absence(fs, file) as path:
            count = min(count, fs.info(path)["size"])
            return _fetch(fs, path, 0, count, watch) if count else b""

    def list(
        self, folder: Location, page: str | None, watch: Watch
    ) -> tuple[Sequence[Entry], None]:
        with self._filesystem() as fs:
            children = self._children(fs, self._path(folder))
        entries = []
        for path, info in children.items():
            is_folder = info["type"] == "directory"
            size = 0 if is_folder else info["size"]
            entries.append(Entry(path.rpartition("/")[2], is_folder, size))
        return entries, None

    def delete(self, files: Sequence[Location], watch: Watch) -> None:
        with self._filesystem() as fs:
            for file in files:
                with suppress(FileNotFoundError):
                    fs.rm_file(self._path(file))

    def remove_folder(self, folder: Location, watch: Watch) -> None:
        with self._filesystem() as fs:
            self._remove(fs, self._path(folder), watch)

    def _remove(self, fs: Any, folder: str, watch: Watch) -> None:
        # Not rm(recursive=True), which takes "[" and "*" for patterns.
        for path, info in self._children(fs, folder).items():
            if info["type"] == "directory" and not info.get("islink"):
                self._remove(fs, path, watch)
            else:
                with suppress(FileNotFoundError):
                    fs.rm_file(path)
            watch.moved()
        if not self._class.async_impl:  # there, rmdir is for buckets
            with suppress(FileNotFoundError):
                fs.rmdir(folder)

    def _children(self, fs: Any, folder: str) -> dict[str, dict[str, Any]]:
        fs.invalidate_cache()
        try:
            listing = fs.ls(folder, detail=True)
        except FileNotFoundError:
            self._require_store(fs)
            return {}
        found = {info["name"].rstrip("/"): info for info in listing}
        itself = found.pop(folder, None)
        if itself and itself["type"] == "file" and not self._class.async_impl:
            raise Fault("it is a file", "Choose a folder.")
        return found

    @contextmanager
    def _proving_absence(self, fs: Any, file: Location) -> Iterator[str]:
        try:
            yield self._path(file)
        except FileNotFoundError:
            self._require_store(fs)
            raise no_such_file(file) from None

    def _require_store(self, fs: Any) -> None:
        """Some say "not found" to refused credentials, so something must be found."""
        path = self._path(self._root)
        bucket = path.partition("/")[0]
        if self._class.async_impl and bucket:
            try:
                fs.ls(bucket)
            except FileNotFoundError:
                raise Fault(f"the bucket {bucket} does not exist", _REMEDY) from None
            return
        while True:
            with suppress(FileNotFoundError):
                fs.ls(path)
                return
            below, path = path, path.rpartition("/")[0] or fs.root_marker
            if path == below:
                raise Fault("neither it nor any folder above it was found", _REMEDY)

    def _make_parent(self, fs: Any, file: Location) -> str:
        path = self._path(file)
        if not self._class.async_impl:  # there, it would create the bucket
            fs.makedirs(path.rpartition("/")[0] or "/", exist_ok=True)
        return path

    def _path(self, place: Location) -> str:
        return str(self._class._strip_protocol(str(place)))

    @contextmanager
    def _filesystem(self, *, unclear: bool = False) -> Iterator[Any]:
        with foreign_errors(self._options, _REMEDY, unclear=unclear):
            with self._lock:
                if self._instance is None:
                    private = {"skip_instance_cache": True, "use_listings_cache": False}
                    from_url = self._class._get_kwargs_from_urls(str(self._root))
                    self._instance = self._class(
                        **{**from_url, **self._options, **private}
                    )
            yield self._instance


def _check_size(fs: Any, path: str, expected: int, unclear: bool = False) -> None:
    try:
        size = fs.info(path)["size"]
    except FileNotFoundError:
        size = None
    if size != expected:
        cause = f"the store took {expected} bytes, and holds {size or 0}"
        raise Fault(cause, _REMEDY, passing=True, unclear=unclear)


def _fetch(fs: Any, path: str, start: int, count: int, watch: Watch) -> bytes:
    data = bytes(fs.cat_file(path, start=start, end=start + count))
    watch.moved()  # raises if the caller has left, before we touch its memory
    if len(data) != count:
        raise Fault(f"{len(data)} of {count} bytes came", _REMEDY, passing=True)
    return data
