"""A folder that another tool wrote, and ranges of its files. Nothing here writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import msgspec

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.limits import MAX_JSON_BYTES, excess
from asyncckpt.load.sources import hub_cache
from asyncckpt.storage import Entry, Storage

_T = TypeVar("_T")
# Small ranges this close together are read by one request, up to this length.
_GAP_BYTES, _REQUEST_BYTES = 32 << 10, 8 << 20


@dataclass(frozen=True, slots=True)
class Blob:
    """``size`` bytes of a file, from ``at`` on: all of it, or a zip member in it."""

    file: str  # its name in the storage
    at: int
    size: int
    crc: int | None = None  # the CRC-32 that the writer recorded for just these bytes
    data: bytes | None = field(default=None, repr=False)  # if read and checked already

    def part(self, at: int, size: int) -> Blob:
        """Return a range of it, which must lie inside."""
        if not 0 <= at <= at + size <= self.size:
            raise DamagedCheckpointError(
                f"{self.file} is cut short: it should reach byte "
                f"{self.at + at + size}, and ends at {self.at + self.size}"
            )
        data = None if self.data is None else self.data[at : at + size]
        return Blob(self.file, self.at + at, size, None, data)


class Files:
    """One folder. It is listed once, and only listed files are ever opened."""

    def __init__(self, storage: Storage, folder: str = "") -> None:
        self.storage, self.folder = storage, folder

    @cached_property
    def entries(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.storage.list(self.folder)}

    @property
    def name(self) -> str:
        return (self.storage.location / self.folder).name

    def path(self, name: str) -> str:
        """Return what the storage calls a child."""
        return f"{self.folder}/{name}" if self.folder else name

    def has_file(self, name: str) -> bool:
        return name in self.entries and not self.entries[name].is_folder

    def has_folder(self, name: str) -> bool:
        return name in self.entries and self.entries[name].is_folder

    def inside(self, name: str) -> Files:
        """Return a folder in this one. A name that a file gave cannot lead outside."""
        if not self.has_folder(name):
            raise DamagedCheckpointError(f"the folder {self.path(name)} is missing")
        if self.entries[name].is_link:
            raise DamagedCheckpointError(
                f"{self.path(name)} is a symbolic link, and those are not followed. If "
                "you trust it, pass its own path"
            )
        return Files(self.storage, self.path(name))

    def blob(self, name: str) -> Blob:
        """Return all of a file in this folder, without reading it."""
        if not self.has_file(name):
            raise DamagedCheckpointError(f"{self.path(name)} is missing")
        path, entry = self.path(name), self.entries[name]
        if entry.is_link:
            if target := hub_cache.link_target(self.storage.location, path):
                return Blob(target.name, 0, target.size)
            self.storage.read(path, 0)  # which says that links are not followed
        return Blob(path, 0, entry.size)

    def read(self, name: str, limit: int = MAX_JSON_BYTES) -> bytes:
        blob = self.blob(name)
        if blob.size > limit:
            raise DamagedCheckpointError(
                f"{self.path(name)} is over the limit of {limit:,} bytes"
            )
        return read_blobs(self.storage, [blob])[0]

    def tag(self, name: str = "latest") -> str:
        """Return the folder's name that DeepSpeed keeps in such a file."""
        return self.read(name, 4096).decode(errors="replace").strip()

    def json(self, name: str, schema: type[_T]) -> _T:
        return parse_json(self.read(name), schema, self.path(name))


def parse_json(data: bytes, schema: type[_T], what: str) -> _T:
    if limit := excess(data):
        raise DamagedCheckpointError(f"{what} is over {limit}")
    try:
        return msgspec.json.decode(data, type=schema)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise DamagedCheckpointError(f"{what} is malformed: {error}") from None


def convert(value: Any, schema: type[_T], what: str) -> _T:
    """Check an unpickled value against ``schema``."""
    try:
        return msgspec.convert(value, schema)
    except (msgspec.ValidationError, RecursionError) as error:
        raise DamagedCheckpointError(f"{what} is malformed: {error}") from None


def read_blobs(storage: Storage, blobs: Sequence[Blob]) -> list[bytes]:
    """Read small ranges side by side, neighbours in one request. No CRC is checked."""
    found = [blob.data or b"" for blob in blobs]
    wanted = (n for n, blob in enumerate(blobs) if blob.data is None)
    requests: list[list[int]] = []
    file, start, stop = "", 0, 0
    for number in sorted(wanted, key=lambda n: (blobs[n].file, blobs[n].at)):
        blob = blobs[number]
        end = blob.at + blob.size
        if (
            blob.file != file
            or blob.at > stop + _GAP_BYTES
            or end - start > _REQUEST_BYTES
        ):
            requests.append([])
            file, start, stop = blob.file, blob.at, end
        stop = max(stop, end)
        requests[-1].append(number)

    reads = []
    for numbers in requests:
        first, end = (
            blobs[numbers[0]],
            max(blobs[n].at + blobs[n].size for n in numbers),
        )
        reads.append((first.file, first.at, memoryview(bytearray(end - first.at))))
    storage.read_ranges(reads)
    for numbers, (_, start, data) in zip(requests, reads, strict=True):
        for number in numbers:
            at = blobs[number].at - start
            found[number] = bytes(data[at : at + blobs[number].size])
    return found
