"""Reads what torch.save wrote, by range. Its tensors stay in the file."""

from __future__ import annotations

import struct
import threading
from collections.abc import Iterable
from itertools import islice
from math import prod
from typing import Any

from zlib_ng.zlib_ng import crc32

from asyncckpt.errors import (
    DamagedCheckpointError,
    NewerFormatError,
    UnsupportedStateError,
)
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.limits import MAX_JSON_BYTES
from asyncckpt.format.regions import flat_index
from asyncckpt.load.sources import zips
from asyncckpt.load.sources.contents import WholeTensor
from asyncckpt.load.sources.files import Blob, read_blobs
from asyncckpt.load.sources.unpickle import CutPickleError, unpickle, unpickle_at
from asyncckpt.load.sources.zips import Ranges, Reading, ZipMember
from asyncckpt.storage import Storage

# This much of each end holds all but the elements of an archive of one tensor.
_END_BYTES = 2 << 10
_KEPT_BYTES = 4 << 10  # A member up to this size is kept, if it was read anyway.
_SCALAR_BYTES = 8  # One up to this size is always read, such as an optimizer's step.
_SMALL_BYTES = 16 << 20
_NEWEST_VERSION = 10
_OLD_MAGIC = 0x1950A86A20F9469CFC6C
_OLD_VERSION = 1001

# Pickles that are just one tensor, with the key of its storage. DCP has many alike.
_Known = dict[bytes, tuple[str, WholeTensor]]


class Archive:
    """What one call of torch.save wrote, which may be a slice of a file."""

    def __init__(self, storage: Storage, blob: Blob) -> None:
        self.storage, self.blob = storage, blob
        self._values: list[Any] = []  # Threads may both open it. The first one counts.
        self._lock = threading.Lock()

    @property
    def value(self) -> Any:
        """The saved object, with a ``WholeTensor`` for each tensor."""
        if not self._values:
            with self._lock:
                open_all([self])
        return self._values[0]


def open_all(archives: Iterable[Archive]) -> None:
    """Open many archives in step, so that they share their requests."""
    by_storage: dict[Storage, list[Reading[None]]] = {}
    known: _Known = {}
    for archive in dict.fromkeys(archives):
        if not archive._values:
            by_storage.setdefault(archive.storage, []).append(_open(archive, known))
    for storage, readings in by_storage.items():
        waiting = [(each, next(each, None)) for each in readings]
        while needs := [(each, blobs) for each, blobs in waiting if blobs]:
            read = iter(read_blobs(storage, [b for _, blobs in needs for b in blobs]))
            waiting = [
                (each, _resume(each, list(islice(read, len(blobs)))))
                for each, blobs in needs
            ]


def small_bytes(storage: Storage, tensor: WholeTensor) -> bytes:
    """Read a small tensor's elements in row-major order, and check them."""
    blob, itemsize = tensor.blob, ITEMSIZE[tensor.dtype]
    if not (size := prod(tensor.shape) * itemsize):
        return b""
    span = size
    if tensor.strides is not None:
        last = flat_index(tuple(n - 1 for n in tensor.shape), tensor.strides)
        span = (last + 1) * itemsize
    if max(size, span) > _SMALL_BYTES:
        raise DamagedCheckpointError(
            f"{blob.file} has a large tensor where a small one belongs"
        )
    start = tensor.offset * itemsize
    if blob.data is None and (blob.crc is None or blob.size > _SMALL_BYTES):
        blob, start = blob.part(start, span), 0
    (data,) = read_blobs(storage, [blob])
    if blob.crc is not None and crc32(data) != blob.crc:
        raise DamagedCheckpointError(
            f"{blob.file} does not match its CRC in bytes {blob.at} to "
            f"{blob.at + blob.size}"
        )
    if tensor.strides is None:
        return data[start : start + size]
    import numpy

    strides = [stride * itemsize for stride in tensor.strides]
    return numpy.ndarray(tensor.shape, f"V{itemsize}", data, start, strides).tobytes()


def scalar(storage: Storage, value: Any) -> Any:
    """Return a tensor without dimensions as a number, and anything else as it is."""
    if not isinstance(value, WholeTensor) or value.shape:
        return value
    if value.dtype == "bfloat16":
        return struct.unpack("<f", b"\0\0" + small_bytes(storage, value))[0]
    if value.dtype not in _NUMBERS:
        return value
    return struct.unpack(f"<{_NUMBERS[value.dtype]}", small_bytes(storage, value))[0]


_NUMBERS = {
    "bool": "?",
    "uint8": "B",
    "int8": "b",
    "uint16": "H",
    "int16": "h",
    "uint32": "I",
    "int32": "i",
    "uint64": "Q",
    "int64": "q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}


def _resume(reading: Reading[None], read: list[bytes]) -> list[Blob] | None:
    try:
        return reading.send(read)
    except StopIteration:
        return None


def _open(archive: Archive, known: _Known) -> Reading[None]:
    ranges, size = Ranges(archive.blob), archive.blob.size
    ends = [(0, _END_BYTES), (size - _END_BYTES, _END_BYTES)]
    if size <= _KEPT_BYTES + 2 * _END_BYTES:
        ends = [(0, size)]
    read = yield from ranges.fetch(ends, wide=True)
    head = read[0]
    if head.startswith(zips.MAGIC):
        value = yield from _read_zip(ranges, read[-1], known)
    elif _OLD_MAGIC.to_bytes(10, "little") in head[:32]:
        value = yield from _read_old_format(ranges, head)
    elif head.startswith(b"version https://git-lfs"):
        raise ranges.damage(
            "is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`"
        )
    elif len(head) < len(zips.MAGIC):
        raise ranges.damage(f"is cut short: it has {size} bytes")
    else:
        raise ranges.damage("is not a file that torch.save wrote")
    archive._values.append(value)


def _read_zip(ranges: Ranges, tail: bytes, known: _Known) -> Reading[Any]:
    members = yield from zips.read_members(ranges, tail)
    folder = next(iter(members), b"").partition(b"/")[0] + b"/"
    if folder + b"constants.pkl" in members:
        raise zips.torchscript(ranges)
    if not (pickled := members.get(folder + b"data.pkl")):
        raise ranges.damage("is a zip file that torch.save did not write")
    if pickled.size > MAX_JSON_BYTES:
        raise ranges.damage(
            f"has a pickle over the limit of {MAX_JSON_BYTES >> 20} MiB"
        )
    has_crcs = any(m.crc for m in members.values())  # torch can be told to skip them
    version = members.get(folder + b".data/version") or members.get(folder + b"version")
    order = members.get(folder + b"byteorder")
    wanted = [
        member
        for member in members.values()
        if member.size <= _SCALAR_BYTES or member is pickled
    ]
    yield from ranges.fetch((m.at, m.size) for m in wanted)

    def checked(member: ZipMember) -> bytes | None:
        data = ranges.get(member.at, member.size)
        if data is not None and has_crcs:
            zips.check_crc(ranges, member, data)
        return data

    if order and checked(order) != b"little":
        raise _big_endian(ranges)
    if version:
        _check_version(ranges, (checked(version) or b"").strip())
    blobs: dict[str, Blob] = {}

    def find(key: str, size: int) -> Blob:
        if (blob := blobs.get(key)) is None:
            if not (member := members.get(folder + b"data/" + key.encode())):
                raise ranges.damage(f"lacks the member data/{key:.40}")
            data = checked(member) if member.size <= _KEPT_BYTES else None
            file, at = ranges.blob.file, ranges.blob.at + member.at
            crc = member.crc if has_crcs else None
            blob = blobs[key] = Blob(file, at, member.size, crc, data)
        if blob.size != size:
            raise ranges.damage(
                f"has {blob.size:,} bytes in data/{key:.40}, and should have {size:,}"
            )
        return blob

    if (data := checked(pickled) or b"") in known:
        key, like = known[data]
        blob = find(key, like.blob.size)
        return WholeTensor(like.dtype, like.shape, blob, like.offset, like.strides)
    value = unpickle(data, ranges.what, find)
    if isinstance(value, WholeTensor) and len(blobs) == 1:
        known[data] = next(iter(blobs)), value
    return value


def _check_version(ranges: Ranges, version: bytes) -> None:
    if not (version.isdigit() and len(version) <= _SCALAR_BYTES):
        raise ranges.damage("has a malformed version")
    if int(version) > _NEWEST_VERSION:
        raise _newer(ranges, int(version))


def _read_old_format(ranges: Ranges, head: bytes) -> Reading[Any]:
    """Read what torch wrote before 1.6: five pickles, and then the storages."""
    blob, what = ranges.blob, ranges.what
    sizes: dict[str, int] = {}

    def measure(key: str, size: int) -> Blob:
        if sizes.setdefault(key, size) != size:
            raise ranges.damage("gives a storage two sizes")
        return Blob(blob.file, 0, size)

    while True:  # Only the pickles themselves tell where they end.
        sizes.clear()
        try:
            _, at = unpickle_at(head, 0, what)
            version, at = unpickle_at(head, at, what)
            system, start = unpickle_at(head, at, what)
            if type(version) is not int or type(system) is not dict:
                raise ranges.damage("has a malformed version")
            if version != _OLD_VERSION:
                raise _newer(ranges, version)
            if system.get("little_endian") is not True:
                raise _big_endian(ranges)
            _, at = unpickle_at(head, start, what, measure)
            keys, at = unpickle_at(head, at, what)
            break
        except CutPickleError:
            if len(head) == blob.size:
                raise
            if len(head) == MAX_JSON_BYTES:
                raise ranges.damage(
                    f"has a pickle over the limit of {MAX_JSON_BYTES >> 20} MiB"
                ) from None
            length = min(max(8 * len(head), 256 << 10), blob.size, MAX_JSON_BYTES)
            (head,) = yield from ranges.fetch([(0, length)])
    if not (
        type(keys) is list
        and all(type(key) is str for key in keys)
        and sorted(keys) == sorted(sizes)
    ):
        raise ranges.damage("lists other storages than it uses")
    blobs = {}
    for key in keys:  # Each follows its length, which takes 8 bytes.
        blobs[key] = blob.part(at + 8, sizes[key])
        at += 8 + sizes[key]
    if at != blob.size:
        raise ranges.damage("has other bytes after its end")
    return unpickle_at(head, start, what, lambda key, _: blobs[key])[0]


def _newer(ranges: Ranges, version: int) -> NewerFormatError:
    return NewerFormatError(
        f"{ranges.what} is in version {version} of torch.save's format, which this "
        "version does not know. Upgrade asyncckpt."
    )


def _big_endian(ranges: Ranges) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{ranges.what} was written on a big-endian machine. If you trust the file, "
        "load it with torch.load on this one and save it again."
    )
