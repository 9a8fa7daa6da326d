"""What a back end does: one attempt at one operation, with no retry or deadline."""

from __future__ import annotations

import base64
import hashlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncckpt.errors import StorageError
from asyncckpt.storage.location import Location
from asyncckpt.storage.watchdog import Watchdog


class Entry(NamedTuple):
    """A direct child of a folder. A folder's size is 0."""

    name: str
    is_folder: bool
    size: int
    is_link: bool = False


@dataclass(frozen=True)
class Content:
    """What a copy must turn out to hold."""

    data: memoryview
    checksums: dict[str, str]  # of these very bytes, and never from a store

    def checksum(self, algorithm: str) -> str:
        if algorithm not in self.checksums:
            self.checksums[algorithm] = checksum(algorithm, self.data)
        return self.checksums[algorithm]


class NoSuchFile(StorageError):
    """The store works, and says that the file does not exist."""


class ShortRead(StorageError):
    """The store works, and says that the file ends before the bytes asked for."""


def no_such_file(file: Location) -> NoSuchFile:
    return NoSuchFile(f"{file} does not exist.")


def short_read(file: Location, end: int) -> ShortRead:
    return ShortRead(f"{file} is cut short: it should hold at least {end} bytes.")


class Fault(Exception):
    """A failed attempt. Its text is the cause, and holds no credentials.

    ``retryable``: another attempt may succeed. ``outcome_unknown``: the store may have
    done what was asked, or may still do it. ``unreached``: no connection was made.
    ``is_outage``: waiting may mend it, even though no prompt retry would.
    """

    def __init__(
        self,
        cause: str,
        remedy: str,
        *,
        retryable: bool = False,
        outcome_unknown: bool = False,
        unreached: bool = False,
        is_outage: bool = False,
    ) -> None:
        super().__init__(cause.rstrip(". "))
        self.remedy = remedy
        self.retryable = retryable
        self.outcome_unknown = outcome_unknown
        self.unreached = unreached
        self.retry_seconds = math.inf  # a limit on retrying, below the timeout
        self.is_outage = is_outage
        self.is_repeatable = True  # false if a later success would prove nothing

    @property
    def may_pass(self) -> bool:
        """Whether it is what a store that is down, or out of reach, does."""
        return self.is_outage or (self.retryable and self.retry_seconds == math.inf)


class Backend(ABC):
    """One kind of store. Its constructor does no I/O, and it is thread-safe."""

    concurrency: int
    """How many files to move at a time."""

    read_factor = 1
    """A load reads that many times as many ranges at a time."""

    interruptible = False
    """Whether a stalled attempt can be ended, which makes another one worthwhile."""

    visible_is_durable = True
    """Whether reading a file back proves that it would survive a power cut."""

    delete_batch = 1
    """The most files that one call of :meth:`delete` takes."""

    copies = False
    """Whether :meth:`copy` is worth a try."""

    is_bucket = False
    """Whether a write replaces a file in one step, and folders need no removing."""

    has_answered = False
    """Whether a call has ever reached the store. Until then, few attempts are made."""

    is_resolved = True

    def resolve(self, watchdog: Watchdog) -> Backend:
        """Ask the store what kind it is, and return the back end to use for it."""
        return self

    def writes_in_parts(self, nbytes: int) -> bool:
        """Whether a failed write of this size calls for :meth:`abort_parts`."""
        return False

    def abort_parts(self, file: Location, watchdog: Watchdog) -> None:  # noqa: B027
        """Drop the hidden parts that failed writes of ``file`` have left."""

    @abstractmethod
    def write(self, file: Location, data: memoryview, watchdog: Watchdog) -> None:
        """Store a new file durably and whole."""

    def copy(
        self, source: Location, file: Location, content: Content, watchdog: Watchdog
    ) -> None:
        """Make a durable, separate copy of ``source``, and prove its content.

        After a fault with a known outcome, the name of ``file`` is still free.
        """
        raise Fault("this store cannot prove what a copy holds", "")

    def commit(self, file: Location, data: bytes, watchdog: Watchdog) -> None:
        """Store a file so that it appears whole or not at all."""
        self.write(file, memoryview(data), watchdog)

    def sync_folder(self, folder: Location, watchdog: Watchdog) -> None:  # noqa: B027
        """Make a folder's entries durable. Object stores have nothing to do."""

    @abstractmethod
    def read_into(
        self, file: Location, offset: int, out: memoryview, watchdog: Watchdog
    ) -> None:
        """Fill ``out``, which is not empty."""

    @abstractmethod
    def read(self, file: Location, count: int, watchdog: Watchdog) -> bytes:
        """Return the first ``count`` bytes, or all of a shorter file."""

    @abstractmethod
    def list(
        self, folder: Location, page: str | None, watchdog: Watchdog
    ) -> tuple[Sequence[Entry], str | None]:
        """Return one page of a folder's children, and the next page's token."""

    @abstractmethod
    def delete(self, files: Sequence[Location], watchdog: Watchdog) -> None:
        """Delete files, durably. It is fine if they are absent."""

    @abstractmethod
    def remove_folder(self, folder: Location, watchdog: Watchdog) -> None:
        """Delete a folder and all that is in it. It is fine if it is absent."""

    def close(self) -> None:  # noqa: B027
        """Drop idle connections."""


ALGORITHMS = ("CRC32", "MD5", "SHA1", "SHA256")


def checksum(algorithm: str, data: memoryview) -> str:
    if algorithm == "CRC32":
        digest = zlib.crc32(data).to_bytes(4)
    else:
        digest = hashlib.new(algorithm.lower(), data, usedforsecurity=False).digest()
    return base64.b64encode(digest).decode()
