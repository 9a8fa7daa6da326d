"""Local and network disks: direct I/O where it is supported, fsync, and rename."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import secrets
import shutil
import stat
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from asyncckpt.errors import CheckpointError, DamagedCheckpointError
from asyncckpt.format.hashes import digest
from asyncckpt.storage import locks
from asyncckpt.storage.backend import (
    Backend,
    Content,
    Entry,
    Fault,
    no_such_file,
    short_read,
)
from asyncckpt.storage.location import Location
from asyncckpt.storage.watchdog import Watchdog

_BLOCK = 4096
_SMALLEST_DIRECT = 64 * 1024
# Each call may wait 5 ms for the GIL, and progress shows only between calls.
_CHUNK = 32 * 1024 * 1024
_O_DIRECT: int = getattr(os, "O_DIRECT", 0)
_FICLONE: int = getattr(fcntl, "FICLONE", 0x40049409)  # named since Python 3.12
_NO_REFLINKS = {errno.EINVAL, errno.ENOSYS, errno.ENOTTY, errno.EOPNOTSUPP, errno.EXDEV}
_COMPARED = 8 * 1024 * 1024

# Network filesystems report a server's hiccup in these ways.
_RETRYABLE = {errno.EAGAIN, errno.EIO, errno.ESTALE, errno.ETIMEDOUT}
# And in these, that the server or a FUSE daemon is gone for now.
_MOUNT_DOWN = {errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETUNREACH, errno.ENOTCONN}
_NO_RENAME = (
    "A commit needs that. If this is a mounted bucket, as with Mountpoint for S3, give "
    "its s3:// URL as the path instead."
)
_REMEDIES = {
    errno.ENOSPC: "The disk is full: free some space, or set keep_last.",
    errno.EDQUOT: "The quota is used up: free some space, or set keep_last.",
    errno.EACCES: "Give this user access to the folder, or choose another.",
    errno.EPERM: "Give this user access to the folder, or choose another.",
    errno.EROFS: "Choose a folder on a disk that can be written.",
    errno.ENOTDIR: "A part of the path is a file: choose a folder.",
    errno.EEXIST: "Something else has that name: move it, or choose another folder.",
    errno.EFBIG: "Raise the limit on file size (ulimit -f), or choose another disk.",
    errno.EMFILE: "Raise the limit on open files (ulimit -n).",
}


class LocalBackend(Backend):
    concurrency = 4
    read_factor = 4  # a fast disk reads faster from a deeper queue; writes do not gain
    visible_is_durable = False
    delete_batch = 1000

    def __init__(self, root: Location, folder_mode: int = 0o777) -> None:
        self._root, self._folder_mode = root.path, folder_mode
        self._unsynced: set[str] = set()  # folders in which we made a folder
        self.copies = sys.platform == "linux"  # until a reflink is refused
        self._can_rename = False

    def write(self, file: Location, data: memoryview, watchdog: Watchdog) -> None:
        with _as_fault(), self._create(file.path, len(data)) as fd:
            _transfer(os.pwritev, fd, 0, data, watchdog)

    def copy(
        self, source: Location, file: Location, content: Content, watchdog: Watchdog
    ) -> None:
        try:
            with (
                _as_fault(retry=False),
                _open_plain_file(source) as (original, _),
                self._create(file.path, len(content.data)) as fd,
            ):
                try:
                    fcntl.ioctl(fd, _FICLONE, original)
                except OSError as error:
                    self.copies &= error.errno not in _NO_REFLINKS
                    raise
                if not _holds(fd, content.data, watchdog):
                    raise Fault(f"{source} no longer holds the same bytes", "")
        except CheckpointError as error:  # the source is gone, or is no plain file
            raise Fault(str(error), "") from None

    def commit(self, file: Location, data: bytes, watchdog: Watchdog) -> None:
        folder = os.path.dirname(file.path)
        draft = os.path.join(folder, f".{secrets.token_hex(8)}.tmp")
        self.write(Location(file.protocol, draft), memoryview(data), watchdog)
        # Over NFS a rename can take effect and still report an error.
        with _as_fault(outcome_unknown=True):
            try:
                watchdog.check()
                os.replace(draft, file.path)
            except BaseException as error:
                os.unlink(draft)
                if isinstance(error, OSError):  # the draft was there: nothing landed
                    raise _fault(error) from error
                raise
            self._sync_upwards(folder, watchdog)

    def sync_folder(self, folder: Location, watchdog: Watchdog) -> None:
        with _as_fault(retry=False):
            self._sync_upwards(folder.path, watchdog)

    def read_into(
        self, file: Location, offset: int, out: memoryview, watchdog: Watchdog
    ) -> None:
        with _as_fault(), _open_plain_file(file) as (fd, size):
            end = offset + len(out)
            if size < end or _transfer(os.preadv, fd, offset, out, watchdog) < len(out):
                raise short_read(file, end)

    def read(self, file: Location, count: int, watchdog: Watchdog) -> bytes:
        with _as_fault(), _open_plain_file(file) as (fd, size):
            out = memoryview(bytearray(min(size, count)))
            return bytes(out[: _move(os.preadv, fd, 0, out, watchdog)])

    def list(
        self, folder: Location, page: str | None, watchdog: Watchdog
    ) -> tuple[Sequence[Entry], None]:
        entries = []
        with _as_fault(), suppress(FileNotFoundError), os.scandir(folder.path) as scan:
            for child in scan:
                with suppress(FileNotFoundError):  # deleted meanwhile
                    entries.append(_entry(child))
                watchdog.moved()
        return entries, None

    def delete(self, files: Sequence[Location], watchdog: Watchdog) -> None:
        with _as_fault():
            for file in files:
                with suppress(FileNotFoundError, NotADirectoryError):
                    os.unlink(file.path)
                watchdog.moved()
        with _as_fault(retry=False):
            for folder in {os.path.dirname(file.path) for file in files}:
                with suppress(FileNotFoundError, NotADirectoryError):
                    _sync_entries(folder)

    def remove_folder(self, folder: Location, watchdog: Watchdog) -> None:
        with _as_fault(), suppress(FileNotFoundError):
            if os.path.islink(folder.path):
                os.unlink(folder.path)
            else:
                _empty(folder.path, watchdog)
                os.rmdir(folder.path)
            _sync_entries(os.path.dirname(folder.path))

    def lock(self, folder: Location, watchdog: Watchdog) -> None:
        """Make a save's folder, and hold its lock."""
        with _as_fault():
            self._make_folder(folder.path)
            locks.lock(folder.path)

    def check_rename(self, watchdog: Watchdog) -> None:
        """Refuse a mount on which a commit would fail, before any shard is written."""
        if self._can_rename:
            return
        old, new = (f"{self._root}/.{secrets.token_hex(8)}.tmp" for _ in range(2))
        try:
            self._make_folder(self._root)
            os.close(os.open(old, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            os.replace(old, new)
            self._can_rename = True
        except OSError as error:  # The save itself will report any other error.
            if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise Fault(
                    "its filesystem cannot rename a file", _NO_RENAME
                ) from error
        finally:
            for path in (old, new):
                with suppress(OSError):
                    os.unlink(path)

    @contextmanager
    def _create(self, path: str, expected: int) -> Iterator[int]:
        """Yield a new file to fill. It ends up durable at that size, or removed."""
        self._make_folder(os.path.dirname(path))
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            try:
                yield fd
                _sync(fd)
                size = os.fstat(fd).st_size
            finally:
                os.close(fd)
            if size != expected:
                raise OSError(errno.EIO, f"{size} of {expected} bytes were stored")
        except BaseException:
            with suppress(OSError):  # on a full disk, give the space back
                os.unlink(path)
            raise

    def _make_folder(self, path: str) -> None:
        if os.path.isdir(path):
            return
        above = os.path.dirname(path)
        if above != path:
            self._make_folder(above)
        with suppress(FileExistsError):  # another rank was faster, or open() will say
            os.mkdir(path, self._folder_mode)
        self._unsynced.add(above)

    def _sync_upwards(self, folder: str, watchdog: Watchdog) -> None:
        """Sync ``folder``, those above it up to the root, and those we added to."""
        _sync_entries(folder)
        while folder != (above := os.path.dirname(folder)):
            folder = above
            if folder in self._unsynced or len(folder) >= len(self._root):
                watchdog.moved()
                # We may have the right to enter it, but not to read it.
                with suppress(PermissionError):
                    _sync_entries(folder)
                self._unsynced.discard(folder)


_Call = Callable[[int, list[memoryview], int], int]


def _transfer(
    call: _Call, fd: int, offset: int, view: memoryview, watchdog: Watchdog
) -> int:
    """Move ``view``, bypassing the page cache where possible. Return the count."""
    start = -offset % _BLOCK
    stop = len(view) - (offset + len(view)) % _BLOCK
    done = 0
    if _O_DIRECT and stop - start >= _SMALLEST_DIRECT:
        done = _move(call, fd, offset, view[:start], watchdog)
        flags = fcntl.fcntl(fd, fcntl.F_GETFL)
        try:
            fcntl.fcntl(fd, fcntl.F_SETFL, flags | _O_DIRECT)
            done += _move(call, fd, offset + done, view[done:stop], watchdog)
        except OSError as error:
            # Only the kernel knows whether this filesystem and this alignment allow
            # direct I/O.
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.EOPNOTSUPP):
                raise
        fcntl.fcntl(fd, fcntl.F_SETFL, flags)
    return done + _move(call, fd, offset + done, view[done:], watchdog)


def _move(
    call: _Call, fd: int, offset: int, view: memoryview, watchdog: Watchdog
) -> int:
    done = 0
    while done < len(view):
        watchdog.check()
        count = call(fd, [view[done : done + _CHUNK]], offset + done)
        if count == 0:
            break
        done += count
        watchdog.moved()
    return done


def _holds(fd: int, data: memoryview, watchdog: Watchdog) -> bool:
    """Whether the file equals ``data``. Hashing frees the GIL, and == does not."""
    scratch = memoryview(mmap.mmap(-1, _COMPARED, flags=mmap.MAP_PRIVATE))
    for start in range(0, len(data), _COMPARED):
        part = data[start : start + _COMPARED]
        count = _transfer(os.preadv, fd, start, scratch[: len(part)], watchdog)
        if digest(scratch[:count]) != digest(part):
            return False
    return True


@contextmanager
def _open_plain_file(file: Location) -> Iterator[tuple[int, int]]:
    """Yield a descriptor and the size. Links, pipes and devices are not opened."""
    try:
        _require_plain(file, os.lstat(file.path))
        # The flags hold even if the file is swapped after that check.
        fd = os.open(file.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        raise no_such_file(file) from None
    try:
        status = os.fstat(fd)
        _require_plain(file, status)
        os.set_blocking(fd, True)
        yield fd, status.st_size
    finally:
        os.close(fd)


def _require_plain(file: Location, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        kinds = {stat.S_IFLNK: "a symbolic link", stat.S_IFDIR: "a folder"}
        kind = kinds.get(stat.S_IFMT(status.st_mode), "a pipe, socket or device")
        raise DamagedCheckpointError(
            f"{file} is {kind}, and a checkpoint holds only plain files. If you trust "
            "it, copy the checkpoint with its links resolved (cp -rL)."
        )


def _entry(child: os.DirEntry[str]) -> Entry:
    with suppress(OSError):  # a link that leads nowhere is listed as a file
        if child.is_dir():
            return Entry(child.name, True, 0, child.is_symlink())
    size = child.stat(follow_symlinks=False).st_size
    return Entry(child.name, False, size, child.is_symlink())


def _empty(folder: str, watchdog: Watchdog) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        for child in list(os.scandir(fd)):
            with suppress(FileNotFoundError):
                if child.is_dir(follow_symlinks=False):
                    shutil.rmtree(child.name, dir_fd=fd)
                else:
                    os.unlink(child.name, dir_fd=fd)
            watchdog.moved()
    finally:
        os.close(fd)


def _sync(fd: int) -> None:
    if full_sync := getattr(fcntl, "F_FULLFSYNC", 0):  # macOS's fsync stops short
        with suppress(OSError):
            fcntl.fcntl(fd, full_sync)
            return
    os.fsync(fd)


def _sync_entries(folder: str) -> None:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _sync(fd)
    except OSError as error:
        # Some network and FUSE filesystems have no such thing as syncing a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(fd)


def _fault(
    error: OSError, *, retry: bool = True, outcome_unknown: bool = False
) -> Fault:
    fault = Fault(
        error.strerror or str(error),
        _REMEDIES.get(error.errno or 0, "Check the disk and its mount."),
        retryable=retry and error.errno in _RETRYABLE,
        outcome_unknown=outcome_unknown,
        is_outage=error.errno in _RETRYABLE | _MOUNT_DOWN,
    )
    fault.is_repeatable = retry
    return fault


@contextmanager
def _as_fault(*, retry: bool = True, outcome_unknown: bool = False) -> Iterator[None]:
    # A failed fsync is never retried: the second one succeeds, having nothing to do.
    try:
        yield
    except CheckpointError:
        raise
    except OSError as error:
        raise _fault(
            error, retry=retry and not outcome_unknown, outcome_unknown=outcome_unknown
        ) from error
