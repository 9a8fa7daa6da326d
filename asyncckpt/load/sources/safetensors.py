"""The headers of safetensors files, checked as the safetensors library checks them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Annotated

from msgspec import Meta, Raw, Struct

from asyncckpt.errors import DamagedCheckpointError, UnsupportedStateError
from asyncckpt.format.dtypes import EXPORT_NAME, ITEMSIZE
from asyncckpt.format.limits import MAX_INT
from asyncckpt.load.sources.contents import WholeTensor, check_shape
from asyncckpt.load.sources.files import Blob, parse_json, read_blobs
from asyncckpt.storage import Storage

_MAX_HEADER_BYTES = 100_000_000  # the library's own limit
_FIRST_BYTES = 32 << 10  # Most shards' headers fit, and so take one request.
_DTYPES = {code: name for name, code in EXPORT_NAME.items()}
_Count = Annotated[int, Meta(ge=0, le=MAX_INT)]


class _Entry(Struct, gc=False):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]


def read_headers(
    storage: Storage, blobs: Sequence[Blob], names: Sequence[str]
) -> list[dict[str, WholeTensor]]:
    """Return each file's tensors. ``names`` are what errors call the files."""
    starts = read_blobs(storage, [b.part(0, min(b.size, _FIRST_BYTES)) for b in blobs])
    ends = list(map(_header_end, starts, blobs, names))
    # All headers are in memory at once, so the limit on one also holds for their sum.
    if sum(ends) > 4 * _MAX_HEADER_BYTES:
        raise DamagedCheckpointError(
            f"the headers of {names[0]} and its other shards are over the limit of "
            f"{4 * _MAX_HEADER_BYTES:,} bytes"
        )
    long = [n for n, end in enumerate(ends) if end > len(starts[n])]
    whole = read_blobs(storage, [blobs[n].part(0, ends[n]) for n in long])
    for number, data in zip(long, whole, strict=True):
        starts[number] = data
    return [
        _tensors(start[8:end], blob.part(end, blob.size - end), name)
        for start, end, blob, name in zip(starts, ends, blobs, names, strict=True)
    ]


def _header_end(start: bytes, blob: Blob, name: str) -> int:
    length = int.from_bytes(start[:8], "little")
    if length > _MAX_HEADER_BYTES:
        raise DamagedCheckpointError(f"{name} is not a safetensors file")
    if 8 + length > blob.size:
        raise DamagedCheckpointError(f"{name} is cut short, inside its header")
    return 8 + length


def _tensors(header: bytes, data: Blob, name: str) -> dict[str, WholeTensor]:
    what = f"the header of {name}"
    table = parse_json(header, dict[str, Raw], what)
    if metadata := table.pop("__metadata__", None):
        parse_json(bytes(metadata), dict[str, str] | None, what)  # type: ignore[arg-type]
    entries = {key: parse_json(bytes(raw), _Entry, what) for key, raw in table.items()}
    tensors, at = {}, 0
    for key, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        dtype, shape = _type_and_shape(entry, f"{key} in {name}")
        size = prod(shape) * ITEMSIZE[dtype]
        if entry.data_offsets != (at, at + size):
            raise DamagedCheckpointError(f"{what} has wrong offsets for {key}")
        # A blob of its own, since the format does not promise that it is aligned.
        tensors[key] = WholeTensor(dtype, shape, Blob(data.file, data.at + at, size))
        at += size
    if at != data.size:
        problem = "is cut short" if at > data.size else "is too long"
        raise DamagedCheckpointError(
            f"{name} {problem}: it should have {data.at + at:,} bytes, and has "
            f"{data.at + data.size:,}"
        )
    return tensors


def _type_and_shape(entry: _Entry, what: str) -> tuple[str, tuple[int, ...]]:
    dtype, shape = _DTYPES.get(entry.dtype), entry.shape
    is_paired = entry.dtype == "F4"  # torch counts pairs, and safetensors single values
    if dtype is None or (is_paired and (not shape or shape[-1] % 2)):
        raise UnsupportedStateError(
            f"{what} is of the type {entry.dtype[:20]}, which torch cannot hold in "
            "that shape. Convert the file with the tool that wrote it."
        )
    check_shape(dtype, shape, what)
    return dtype, (*shape[:-1], shape[-1] // 2) if is_paired else shape
