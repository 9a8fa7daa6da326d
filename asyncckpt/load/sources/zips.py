"""Finds the members of a zip file from a few ranges of it.

``zipfile`` reads as it goes, and only tells where a member's bytes lie by reading them.
Thousands of archives in a bucket need their reads gathered, and each member's place.
"""

from __future__ import annotations

import struct
from collections.abc import Generator, Iterable
from typing import TypeVar

from msgspec import Struct
from zlib_ng.zlib_ng import crc32

from asyncckpt.errors import DamagedCheckpointError, UnsupportedStateError
from asyncckpt.format.limits import MAX_JSON_BYTES
from asyncckpt.load.sources.files import Blob

_T = TypeVar("_T")
# Yields the ranges that it needs next, and is sent their bytes.
Reading = Generator[list[Blob], list[bytes], _T]

MAGIC = b"PK\x03\x04"
_END = struct.Struct("<4s6xHIIH")  # members, the directory's size and place, comment
_LOCATOR = struct.Struct("<4s4xQ4x")
_END_64 = struct.Struct("<4s28xQQQ")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_HEADER = struct.Struct("<4s22xHH")
_EXTRA = struct.Struct("<HH")
_IN_EXTRA = 0xFFFFFFFF
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_ALIGNMENT = 64
_MOST_EXTRA_BYTES = 32 + _ALIGNMENT  # zip64's field, and the padding
_MAX_MEMBERS = 1 << 20


class ZipMember(Struct, gc=False):
    name: bytes
    header: int  # where its local header starts
    size: int
    crc: int
    flags: int
    end: int = 0  # where the next header, or the directory, starts
    at: int = 0  # where its bytes start; 0 until that is known


class Ranges:
    """The ranges of a blob that have been read."""

    def __init__(self, blob: Blob) -> None:
        self.blob = blob
        self.what = f"{blob.file} at byte {blob.at}" if blob.at else blob.file
        self._wide: list[tuple[int, bytes]] = []
        self._by_start: dict[int, bytes] = {}

    def get(self, at: int, size: int) -> bytes | None:
        for start, data in self._wide:
            if start <= at and at + size <= start + len(data):
                return data[at - start : at - start + size]
        data = self._by_start.get(at, b"")
        return data[:size] if len(data) >= size else None

    def fetch(
        self, ranges: Iterable[tuple[int, int]], *, wide: bool = False
    ) -> Reading[list[bytes]]:
        """Read what is new of these. Only in ``wide`` ones are others found later."""
        ranges = list(ranges)
        found = [self.get(at, size) for at, size in ranges]
        if missing := [n for n, data in enumerate(found) if data is None]:
            read = yield [self.blob.part(*ranges[n]) for n in missing]
            for n, data in zip(missing, read, strict=True):
                found[n] = data
                if wide:
                    self._wide.append((ranges[n][0], data))
                else:
                    self._by_start[ranges[n][0]] = data
        return [data or b"" for data in found]

    def damage(self, problem: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{self.what} {problem}")


def read_members(ranges: Ranges, tail: bytes) -> Reading[dict[bytes, ZipMember]]:
    """Return the members by name, in the file's order. Each one's place is known."""
    count, size, at = _find_directory(ranges, tail)
    (directory,) = yield from ranges.fetch([(at, size)])
    members = _parse_directory(ranges, directory, count)
    members.sort(key=lambda member: member.header)
    for member in reversed(members):
        member.end, at = at, member.header
        if member.header + _HEADER.size + len(member.name) + member.size > member.end:
            raise _damage(ranges, member, "overlaps another, or lies outside the file")
    by_name = {member.name: member for member in members}
    if len(by_name) < len(members):
        twice = next(m for m in members if by_name[m.name] is not m)
        raise _damage(ranges, twice, "appears twice")
    if members and _is_torchs(ranges, members[0]):
        for member in members:
            member.at = _aligned_place(member)
    unknown = [member for member in members if not member.at]
    headers = yield from ranges.fetch(
        (member.header, _HEADER.size + len(member.name)) for member in unknown
    )
    for member, header in zip(unknown, headers, strict=True):
        magic, name_size, extra_size = _HEADER.unpack_from(header)
        member.at = member.header + len(header) + extra_size
        if (magic, name_size, header[_HEADER.size :]) != (
            MAGIC,
            len(member.name),
            member.name,
        ):
            raise _damage(ranges, member, "has a header that is not its own")
        if member.at + member.size > member.end:
            raise _damage(ranges, member, "overlaps another, or lies outside the file")
    return by_name


def check_crc(ranges: Ranges, member: ZipMember, data: bytes) -> None:
    if crc32(data) != member.crc:
        raise _damage(ranges, member, "does not match its CRC")


def _find_directory(ranges: Ranges, tail: bytes) -> tuple[int, int, int]:
    """Return its number of entries, its size and its place."""
    start = ranges.blob.size - len(tail)
    end = tail.rfind(b"PK\x05\x06", 0, max(len(tail) - _END.size + 4, 0))
    if end < 0:
        raise ranges.damage(
            "is cut short: the directory at the end of a zip is missing"
        )
    _, count, size, at, comment = _END.unpack_from(tail, end)
    if end + _END.size + comment != len(tail):
        raise ranges.damage("is cut short, or has other bytes after its end")
    if end >= _LOCATOR.size and tail.startswith(b"PK\x06\x07", end - _LOCATOR.size):
        place = _LOCATOR.unpack_from(tail, end - _LOCATOR.size)[1] - start
        if not (
            0 <= place <= end - _LOCATOR.size - _END_64.size
            and tail.startswith(b"PK\x06\x06", place)
        ):
            raise ranges.damage(_MISPLACED)
        end, (_, count, size, at) = place, _END_64.unpack_from(tail, place)
    if at + size != start + end:
        raise ranges.damage(_MISPLACED)
    if count > _MAX_MEMBERS or size > MAX_JSON_BYTES:
        raise ranges.damage(f"is over the limit of {_MAX_MEMBERS:,} zip members")
    return count, size, at


_MISPLACED = "has lost or gained bytes: its zip directory is not where it should be"


def _parse_directory(ranges: Ranges, directory: bytes, count: int) -> list[ZipMember]:
    members, at = [], 0
    try:
        for _ in range(count):
            entry = _ENTRY.unpack_from(directory, at)
            magic, flags, method, crc, stored, size, named, extra, comment, header = (
                entry
            )
            at += _ENTRY.size + named
            name = directory[at - named : at]
            if _IN_EXTRA in (size, stored, header):
                size, stored, header = _widen(
                    directory[at : at + extra], [size, stored, header]
                )
            at += extra + comment
            if magic != b"PK\x01\x02":
                break
            if method or flags & _ENCRYPTED:
                raise _compressed(ranges, name, directory)
            if stored != size:
                break
            members.append(ZipMember(name, header, size, crc, flags))
    except struct.error:
        pass
    if len(members) != count or at != len(directory):
        raise ranges.damage("has a malformed zip directory")
    return members


def _widen(extra: bytes, numbers: list[int]) -> list[int]:
    """Take the numbers that need 64 bits from an entry's extra fields."""
    at = 0
    while (field := _EXTRA.unpack_from(extra, at))[0] != 1:
        at += _EXTRA.size + field[1]
    wide = extra[at + _EXTRA.size :][: field[1]]
    found = iter(struct.unpack_from(f"<{numbers.count(_IN_EXTRA)}Q", wide))
    return [next(found) if number == _IN_EXTRA else number for number in numbers]


def _is_torchs(ranges: Ranges, first: ZipMember) -> bool:
    """Whether the first header has the field "FB", with which torch's writer pads."""
    header = ranges.get(first.header, _HEADER.size + len(first.name) + 2)
    return header is not None and header.endswith(first.name + b"FB")


def _aligned_place(member: ZipMember) -> int:
    """Find a member's bytes without its header, which would cost a request each.

    torch aligns them, and leaves only a descriptor of 16 or 24 bytes before the next.
    """
    earliest = member.header + _HEADER.size + len(member.name)
    if not member.size:
        return earliest
    if member.flags & _HAS_DESCRIPTOR:
        latest = member.end - member.size
        if latest % _ALIGNMENT in (16, 24):
            at = latest - latest % _ALIGNMENT
            return at if earliest < at <= earliest + _MOST_EXTRA_BYTES else 0
    return 0


def _compressed(ranges: Ranges, name: bytes, directory: bytes) -> Exception:
    if b"/constants.pkl" in directory:
        return torchscript(ranges)
    return UnsupportedStateError(
        f"{ranges.what} has the compressed or encrypted member {_shown(name)}, which "
        "torch.save never writes and which cannot be read by range. If you trust the "
        "file, load it with torch.load and save it again."
    )


def torchscript(ranges: Ranges) -> Exception:
    return UnsupportedStateError(
        f"{ranges.what} is a TorchScript archive, which is a program. If you trust it, "
        "load it with torch.jit.load and save its state_dict with torch.save."
    )


def _damage(ranges: Ranges, member: ZipMember, problem: str) -> DamagedCheckpointError:
    return ranges.damage(f"has a member, {_shown(member.name)}, that {problem}")


def _shown(name: bytes) -> str:
    return name[-100:].decode(errors="replace")
