"""How regions are packed into safetensors files, and the files into one buffer."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import msgspec

from asyncckpt.format.dtypes import ITEMSIZE, SAFETENSORS_NAME
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import Region

PAGE = 4096
FILE_BYTES = 128 << 20  # of data: few enough files, each one quick request
_FEWEST_WRITERS, _MOST_WRITERS = 8, 128
_FILE_TENSORS = 50_000  # keeps a header far below safetensors' 100 MB
_TABLE_BYTES = 64  # of a header with no tensor
_ENTRY_BYTES = 80  # of a tensor's entry there, besides its name and its dimensions

Part = tuple[TensorInfo, Region]


@dataclass(frozen=True)
class Shard:
    """One file. Its ``header`` fills whole pages, and its parts follow with no gap."""

    header: bytes
    parts: tuple[tuple[TensorInfo, Region, int], ...]  # each with its byte in the file
    size: int


def replica_writers(nbytes: int, ranks: int) -> int:
    """Return how many of ``ranks`` share the writing of ``nbytes`` that all hold.

    At a load, every rank reads from every writer. With all ranks as writers, the
    requests would grow with the square of their number.
    """
    return min(max(-(-nbytes // FILE_BYTES), _FEWEST_WRITERS), _MOST_WRITERS, ranks)


def page_ceiling(nbytes: int) -> int:
    return -(-nbytes // PAGE) * PAGE


def pack(
    parts: Iterable[Part], file_bytes: int, *, with_header: bool = False
) -> Iterator[Shard]:
    """Fill files in order, cutting a region where a file is full.

    ``file_bytes`` limits a file's data, or ``with_header`` all of it.
    """
    batch: list[Part] = []
    room = full = file_bytes - (PAGE + _TABLE_BYTES) * with_header
    # Widest first: safetensors allows no padding, and each part must be aligned.
    for tensor, region in sorted(parts, key=lambda part: -ITEMSIZE[part[0].dtype]):
        itemsize = ITEMSIZE[tensor.dtype]
        entry = _most_entry_bytes(tensor) if with_header else 0
        start, need = region.start, entry + (region.stop - region.start) * itemsize
        if entry < need <= room and len(batch) < _FILE_TENSORS:  # It goes in whole.
            batch.append((tensor, region))
            room -= need
            continue
        while start < region.stop:
            if batch and (room - entry < itemsize or len(batch) == _FILE_TENSORS):
                yield _shard(batch)
                batch, room = [], full
            stop = min(region.stop, start + max((room - entry) // itemsize, 1))
            batch.append((tensor, region.between(start, stop)))
            room -= entry + (stop - start) * itemsize
            start = stop
    if batch:
        yield _shard(batch)


def without(shard: Shard, names: Container[str]) -> Shard:
    """Return the file without these tensors. Its header keeps its length."""
    kept = [(t, region) for t, region, _ in shard.parts if t.name not in names]
    return _shard(kept, len(shard.header))


def header(
    entries: Iterable[tuple[str, str, tuple[int, ...]]],
    codes: Mapping[str, str] = SAFETENSORS_NAME,
    least_bytes: int = 0,
) -> bytes:
    """The padded safetensors header for ``(name, dtype, shape)`` laid end to end.

    A dtype that is not in ``codes`` is listed as bytes.
    """
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    at = 0
    for name, dtype, shape in entries:
        nbytes = prod(shape) * ITEMSIZE[dtype]
        code = codes.get(dtype)
        if code == "F4":  # torch counts pairs of values, and safetensors single ones
            shape = (*shape[:-1], 2 * shape[-1])
        table[name] = {
            "dtype": code or "U8",
            "shape": shape if code else (nbytes,),
            "data_offsets": (at, at + nbytes),
        }
        at += nbytes
    text = msgspec.json.encode(table)
    length = max(page_ceiling(8 + len(text)), least_bytes) - 8
    return length.to_bytes(8, "little") + text.ljust(length)


def _most_entry_bytes(tensor: TensorInfo) -> int:
    return len(msgspec.json.encode((tensor.name, tensor.shape))) + _ENTRY_BYTES


def _listed_shape(region: Region) -> tuple[int, ...]:
    full_box = region.numel == prod(region.size) and not region.order
    return region.size if full_box else (region.numel,)


def _shard(batch: list[Part], header_bytes: int = 0) -> Shard:
    listed = ((t.name, t.dtype, _listed_shape(region)) for t, region in batch)
    head = header(listed, least_bytes=header_bytes)
    parts, at = [], len(head)
    for tensor, region in batch:
        parts.append((tensor, region, at))
        at += region.numel * ITEMSIZE[tensor.dtype]
    return Shard(head, tuple(parts), at)
