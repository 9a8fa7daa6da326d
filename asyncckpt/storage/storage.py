"""Files under one location, with deadlines and retries over any back end."""

from __future__ import annotations

import builtins

# Exit hooks run last-in, first-out. Loaded now, this module stops its executors only
# after our own hook has drained: cloud clients need them to refresh credentials.
import concurrent.futures.thread  # noqa: F401
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any, TypeVar

from asyncckpt.errors import (
    CommitUnknownError,
    OutageAtCommitError,
    OutageError,
    StorageError,
    UsageError,
)
from asyncckpt.interrupts import finishes_cleanup
from asyncckpt.log import logger
from asyncckpt.storage.backend import (
    Backend,
    Content,
    Entry,
    Fault,
    NoSuchFile,
    ShortRead,
)
from asyncckpt.storage.foreign import require
from asyncckpt.storage.local import LocalBackend
from asyncckpt.storage.location import Location
from asyncckpt.storage.retries import Retries, Stall
from asyncckpt.storage.traffic import Traffic
from asyncckpt.storage.watchdog import Stalled, Watchdog
from asyncckpt.threads import in_parallel

Result = TypeVar("Result")

_MOST_READS = 16
_RANGES_IN_ATTEMPT = 32
_CLEAN_UP_SECONDS = 10.0
# For each cloud's protocol: its fsspec package, and our module and class for it.
_AZURE = "adlfs", "azure", "AzureClient"
_CLOUDS = {
    "s3": ("s3fs", "s3", "S3Client"),
    "gs": ("gcsfs", "gcs", "GcsClient"),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
}


class Storage:
    """Reads and writes the files under ``location``. Thread-safe; every call blocks.

    Names are relative and separated by ``/``. ``timeout`` is the seconds that a call
    may go without progress, and also how long retryable faults are retried. With
    ``is_private``, the folders that it makes on a disk are for this user alone.
    """

    def __init__(
        self,
        location: Location,
        storage_options: Mapping[str, Any] | None = None,
        *,
        timeout: float = 300.0,
        is_private: bool = False,
    ) -> None:
        if not isinstance(storage_options, Mapping | None):
            raise UsageError(
                f"storage_options must be a dict, not {type(storage_options).__name__}."
            )
        if not timeout > 0:
            raise UsageError(f"timeout must be above 0 seconds, not {timeout}.")
        self.location = location
        self.timeout = timeout
        self.traffic = Traffic()
        self._options = dict(storage_options or {})
        self._open = partial(_open_backend, location, self._options, is_private)
        self._backends = {os.getpid(): self._open()}
        self._borrowers: set[Watchdog] = set()  # attempts that use a caller's memory

    def __deepcopy__(self, memo: object) -> Storage:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        if self._options:
            raise UsageError(
                "A checkpoint that was opened with storage_options cannot be pickled, "
                "since they may hold credentials. Send its path instead."
            )
        return Storage, (self.location,)

    @property
    def concurrency(self) -> int:
        """How many files to move at a time."""
        return self._backend.concurrency

    @property
    def read_concurrency(self) -> int:
        """How many ranges a load reads at a time."""
        return min(self.concurrency * self._backend.read_factor, _MOST_READS)

    @property
    def delete_concurrency(self) -> int:
        """How many folders to delete at a time."""
        return 1 if self.location.is_local else self.concurrency

    @property
    def can_fill_up(self) -> bool:
        """Whether deleting files can make a failed write succeed."""
        return self.location.is_local

    @property
    def has_links(self) -> bool:
        """Whether a folder inside may be a symbolic link that leads elsewhere."""
        return self.location.is_local

    @property
    def is_bucket(self) -> bool:
        """Whether a write replaces a file in one step, and folders need no removing."""
        return self._ready().is_bucket

    @property
    def copies(self) -> bool:
        """Whether :meth:`copy_or_write` has a chance to copy."""
        return self._backend.copies

    @property
    def abandoned(self) -> bool:
        """Whether a call that was given up may still touch its caller's memory."""
        return any(watchdog.abandoned for watchdog in self._borrowers.copy())

    def at(self, location: Location) -> Storage:
        """Another place, reached with the same options."""
        other = Storage(location, self._options, timeout=self.timeout)
        return other.watched(self.traffic)

    def watched(self, traffic: Traffic) -> Storage:
        """The same place and connections, with calls that ``traffic`` follows."""
        view = object.__new__(Storage)
        vars(view).update(vars(self), traffic=traffic)
        return view

    def for_reading(self, location: Location) -> Storage:
        """Like `at`, but without options that were meant for another kind of store."""
        if location == self.location:
            return self
        if self.location.shares_options_with(location):
            return self.at(location)
        return Storage(location, timeout=self.timeout)

    def write(self, name_for: str | Callable[[int], str], data: memoryview) -> str:
        """Store a new file durably, straight from ``data``, and return its name.

        Attempt number n, from 0, is called ``name_for(n)``: an upload that was given
        up can wake later, and must not land on the file that replaced it. A plain name
        will do if ``data`` never changes.
        """
        data, retries, failed = _bytes_of(data), self._retries(), []
        backend = self._ready()
        try:
            for attempt in itertools.count():
                name = name_for if isinstance(name_for, str) else name_for(attempt)
                file = self.location / name
                failed.append(file)
                try:
                    self._attempt(
                        partial(backend.write, file, data), retries, lends_memory=True
                    )
                    failed.pop()
                    break
                except Fault as fault:
                    retries.pause_or_raise(fault, f"write {file}")
        finally:
            for each in set(failed) if backend.writes_in_parts(len(data)) else ():
                self._abort_parts(each)
        if stale := [each for each in failed if each != file]:
            with suppress(Fault):  # They may have landed, and only take up space.
                self._attempt(partial(backend.delete, stale), self._retries())
        return name

    def copy_or_write(
        self, source: str, name_for: Callable[[int], str], content: Content
    ) -> tuple[str, bool]:
        """Like ``write``, for bytes that the file ``source`` is believed to hold.

        The store copies that file if it can prove that the copy holds ``content``.
        Returns the new name, and whether it is a copy.
        """
        retries, spent = self._retries(), 0
        for last in (False, False, True):
            file = self.location / name_for(spent)
            copy = partial(self._ready().copy, self.location / source, file, content)
            try:
                self._attempt(copy, retries, lends_memory=True)
                return name_for(spent), True
            except Fault as fault:
                spent += fault.outcome_unknown
                if last or not fault.retryable or isinstance(fault, Stall):
                    logger.debug("Writing %s, as it was not copied: %s.", file, fault)
                    break
                retries.pause_or_raise(fault, f"copy to {file}")
        return self.write(lambda retry: name_for(spent + retry), content.data), False

    def confirm(self, sizes: Mapping[str, int]) -> None:
        """Check by listing that files which were written are there, at these sizes.

        obstore follows redirects, so the reply to an upload may be some other server's.
        """
        listing = cache(lambda folder: {e.name: e.size for e in self.list(folder)})
        for name, size in () if self.location.is_local else sizes.items():
            folder, _, file = name.rpartition("/")
            if listing(folder).get(file) != size:
                raise StorageError(
                    f"{self.location / name} was uploaded, but the store does not list "
                    "it at its size. Check the endpoint and any proxy."
                )

    def check_can_commit(self) -> None:
        """Refuse a place that would take every shard, and then fail the commit."""
        if isinstance(backend := self._backend, LocalBackend):
            self._retry(f"save to {self.location}", backend.check_rename)

    def sync_folder(self, folder: str) -> None:
        """Make the entries of ``folder``, and the folders that lead to it, durable."""
        place = self.location / folder
        if not self._backend.visible_is_durable:
            sync = partial(self._ready().sync_folder, place)
            self._retry(f"sync {place}", sync, is_once_only=True)

    def commit(self, name: str, data: bytes) -> None:
        """Store a small file atomically and durably.

        Raises CommitUnknownError if it may have landed or may still land, and any
        other StorageError only if it never will.
        """
        file = self.location / name
        commit = partial(self._ready().commit, file, data)
        retries = self._retries()
        outcome_unknown = False
        while True:
            try:
                self._attempt(commit, retries)
                return
            except Fault as fault:
                outcome_unknown |= fault.outcome_unknown
                if outcome_unknown and self._reads_back(file, data):
                    return
                try:
                    retries.pause_or_raise(fault, f"commit {file}")
                except StorageError as error:
                    if not outcome_unknown:
                        raise
                    is_outage = isinstance(error, OutageError)
                    raise (OutageAtCommitError if is_outage else CommitUnknownError)(
                        f"{error} The file may or may not have been stored."
                    ) from error.__cause__

    def read_into(self, name: str, offset: int, out: memoryview) -> None:
        """Fill ``out`` with the file's bytes from ``offset`` on."""
        file, out = self.location / name, _bytes_of(out)
        if offset < 0 or out.readonly:
            raise UsageError(f"Cannot read {file}: bad offset or read-only buffer.")
        if out:
            read = partial(self._ready().read_into, file, offset, out)
            self._retry(f"read {file}", read, lends_memory=True)

    def read_ranges(self, ranges: Sequence[tuple[str, int, memoryview]]) -> None:
        """`read_into` for many small ranges, side by side."""
        if not self.location.is_local:
            in_parallel(lambda r: self.read_into(*r), ranges, self.read_concurrency)
            return
        # An attempt's thread costs more than a small read from a disk, so they share.
        backend, wanted = self._ready(), [r for r in ranges if len(r[2])]
        count = max(-(-len(wanted) // self.read_concurrency), _RANGES_IN_ATTEMPT)

        def read_batch(start: int) -> None:
            batch = [
                (self.location / n, a, o) for n, a, o in wanted[start : start + count]
            ]

            def attempt(watchdog: Watchdog) -> None:
                for file, offset, out in batch:
                    backend.read_into(file, offset, out, watchdog)

            self._retry(f"read {batch[0][0].parent}", attempt, lends_memory=True)

        in_parallel(read_batch, range(0, len(wanted), count), self.read_concurrency)

    def read(self, name: str, limit: int) -> bytes:
        """Return the whole file, or ``limit + 1`` bytes of one that is too long."""
        file = self.location / name
        return self._retry(f"read {file}", partial(self._ready().read, file, limit + 1))

    def list(self, folder: str = "") -> builtins.list[Entry]:
        """Return the folder's children as of now, by name. An absent one has none."""
        place = self.location / folder
        entries: set[Entry] = set()
        page = None
        while True:
            list_page = partial(self._ready().list, place, page)
            found, page = self._retry(f"list {place}", list_page)
            # Object stores allow keys such as "a//b", which no name of ours reaches.
            entries.update(e for e in found if e.name not in ("", ".", ".."))
            if not page:
                return sorted(entries)

    def delete(self, names: Iterable[str]) -> None:
        """Delete files, durably. It is fine if they are absent."""
        files = [self.location / name for name in names]
        size = self._backend.delete_batch

        def delete_batch(start: int) -> None:
            batch = files[start : start + size]
            what = f"delete {batch[0]}" + (" and others" if batch[1:] else "")
            self._retry(what, partial(self._ready().delete, batch))

        in_parallel(delete_batch, range(0, len(files), size), self.concurrency)

    def remove_folder(self, folder: str) -> None:
        """Delete a folder and all that is in it. Links are not followed."""
        if not folder:
            raise UsageError(f"Name a folder inside {self.location} to remove.")
        place = self.location / folder
        self._retry(f"remove {place}", partial(self._ready().remove_folder, place))

    def probe(self, seconds: float, name: str | None) -> str:
        """Make one tiny request. Return why it got no answer, or else nothing.

        It lists, or writes and deletes the file ``name``. A refusal is an answer.
        """

        def ask(watchdog: Watchdog) -> None:
            if not (backend := self._backend).is_resolved:
                backend.resolve(watchdog)
            if name:
                backend.commit(self.location / name, b"\n", watchdog)
                backend.delete([self.location / name], watchdog)
            else:
                backend.list(self.location, None, watchdog)

        retries = self._retries()
        if self._backend.interruptible:  # Otherwise each attempt would leave a thread.
            retries.silence_limit = min(seconds, self.timeout)
        try:
            self._attempt(ask, retries)
        except Stall:
            return "it does not answer"
        except Fault as fault:
            return str(fault) if fault.may_pass else ""
        return ""

    def close(self) -> None:
        """Drop idle connections. A later call opens new ones."""
        self._backend.close()

    @property
    def _backend(self) -> Backend:
        # A forked child must neither use nor finalize its parent's connections.
        pid = os.getpid()
        if pid not in self._backends:
            self._backends[pid] = self._open()
        return self._backends[pid]

    def _ready(self) -> Backend:
        """Return the back end. At the first call, ask the store which one it needs."""
        if not (backend := self._backend).is_resolved:
            backend = self._retry(f"use {self.location}", backend.resolve)
            self._backends[os.getpid()], backend.has_answered = backend, False
        return backend

    def _retries(self, **limits: Any) -> Retries:
        return Retries(self._backend, self.traffic, self.timeout, **limits)

    @finishes_cleanup
    def _retry(
        self,
        what: str,
        call: Callable[[Watchdog], Result],
        *,
        lends_memory: bool = False,
        **limits: Any,
    ) -> Result:
        retries = self._retries(**limits)
        while True:
            try:
                return self._attempt(call, retries, lends_memory=lends_memory)
            except Fault as fault:
                retries.pause_or_raise(fault, what)

    @finishes_cleanup
    def _attempt(
        self,
        call: Callable[[Watchdog], Result],
        retries: Retries,
        *,
        lends_memory: bool = False,
    ) -> Result:
        silence_limit, traffic = retries.silence_limit, self.traffic
        with retries.attempting():
            watchdog = retries.request.attempt = Watchdog(
                silence_limit, longest=self.timeout, is_retry=retries.failures > 0
            )
            if lends_memory:
                self._borrowers.add(watchdog)
            is_cancelled = (lambda: traffic.cancelled) if traffic.is_watched else None
            try:
                result = watchdog.run(call, is_cancelled)
            except Stalled:
                raise Stall(
                    f"nothing moved for {round(watchdog.deadline, 1):g} s",
                    "Check the store and the way to it, or raise timeout.",
                    retryable=silence_limit < self.timeout,
                    outcome_unknown=True,
                    is_outage=True,
                ) from None
            except (NoSuchFile, ShortRead):
                self._note_answer()
                raise
            finally:
                if not watchdog.running:
                    self._borrowers.discard(watchdog)
            self._note_answer()
        return result

    def _note_answer(self) -> None:
        self._backend.has_answered = True
        self.traffic.note_answer()

    def _abort_parts(self, file: Location) -> None:
        try:
            abort = partial(self._backend.abort_parts, file)
            self._retry(f"clean up after {file}", abort, seconds=_CLEAN_UP_SECONDS)
        except StorageError as error:
            logger.warning("%s Parts of a failed upload may remain there.", error)

    def _reads_back(self, file: Location, data: bytes) -> bool:
        if self._backend.visible_is_durable:
            read = partial(self._ready().read, file, len(data) + 1)
            with suppress(Fault, StorageError):
                return bool(self._attempt(read, self._retries()) == data)
        return False


def _bytes_of(view: memoryview) -> memoryview:
    view = memoryview(view)
    return view.cast("B") if view.nbytes else memoryview(bytearray())


def _open_backend(
    location: Location, options: dict[str, Any], is_private: bool
) -> Backend:
    if location.is_local:
        return LocalBackend(location, 0o700 if is_private else 0o777)
    # Imported here, since each brings in a library that takes long to load.
    from fsspec import get_filesystem_class

    from asyncckpt.storage.generic import GenericBackend, plain_filesystem

    if location.protocol not in _CLOUDS:
        return GenericBackend(location, options)
    package, module, name = _CLOUDS[location.protocol]
    require(package, f"The protocol {location.protocol}://")
    registered = get_filesystem_class(location.protocol)
    if registered.__module__.partition(".")[0] != package:
        reason = f"{registered.__name__} is registered for {location.protocol}://"
        return plain_filesystem(location, options, reason)
    from asyncckpt.storage.objects import ObjectBackend

    client = getattr(import_module(f"{__package__}.{module}"), name)
    return ObjectBackend(location, options, client)
