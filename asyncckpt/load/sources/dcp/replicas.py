"""Joins what the ranks saved with ``use_collectives=False``, each for itself.

Whatever is not sharded is then stored once for each rank, and ``dcp.load`` gives each
rank its own. So the copies may differ, and one of them stands for all only if not.
"""

from __future__ import annotations

from typing import Any

from asyncckpt.errors import (
    DamagedCheckpointError,
    UnsupportedStateError,
    format_truncated,
)
from asyncckpt.format.regions import Box
from asyncckpt.load.sources.archives import open_all
from asyncckpt.load.sources.contents import WholeTensor
from asyncckpt.load.sources.dcp.chunks import ChunkFiles
from asyncckpt.load.sources.dcp.counters import optimizer_of, read_count, two_saves
from asyncckpt.load.sources.dcp.metadata import Chunk, Item
from asyncckpt.load.sources.files import Files, read_blobs
from asyncckpt.load.sources.unpickle import Record


def merge(
    saves: list[dict[str, Item]], stored: ChunkFiles
) -> tuple[dict[str, Item], list[str]]:
    """Return the items of all ranks, and notes."""
    if len(saves) == 1:
        return saves[0], []
    items, copies = _joined(saves, stored.files)
    _compare_counters(items, copies, stored)
    # The copies of a tensor are far apart, so only its first and last are compared.
    pairs = [
        (name, chunks[0], other)
        for name, boxes in copies.items()
        for chunks in boxes.values()
        for other in (chunks[1:][-1:] if items[name].dtype else chunks[1:])
    ]
    chunks = ((name, chunk) for name, *both in pairs for chunk in both)
    open_all(stored.archive(c) for name, c in chunks if not items[name].is_raw(c))

    def value(name: str, chunk: Chunk) -> Any:
        if items[name].dtype:
            return stored.locate(name, items[name], chunk)
        return stored.archive(chunk).value

    differing = dict.fromkeys(
        name
        for name, one, other in pairs
        if not _is_equal(value(name, one), value(name, other), stored.files)
    )
    if matrices := [name for name in differing if len(items[name].shape) > 1]:
        raise UnsupportedStateError(
            f"The ranks saved different tensors as {format_truncated(matrices, 3)}, "
            "and nothing says how those make a whole. Load the checkpoint with "
            f"dcp.load on {len(saves)} ranks, and save it again with asyncckpt."
        )
    note = (
        f"The saved ranks differ in {format_truncated(differing, 4)}. Every rank was "
        "given the first one's."
    )
    return items, [note] if differing else []


_Copies = dict[str, dict[Box, list[Chunk]]]


def _joined(
    saves: list[dict[str, Item]], files: Files
) -> tuple[dict[str, Item], _Copies]:
    items: dict[str, Item] = {}
    copies: _Copies = {}
    for rank, save in enumerate(saves):
        for name, item in save.items():
            first = items.setdefault(name, item)
            if (first.dtype, first.shape) != (item.dtype, item.shape):
                raise DamagedCheckpointError(
                    f"{files.path(f'__{rank}.metadata')} gives {name} another shape or "
                    "type than an earlier rank does"
                )
            boxes = copies.setdefault(name, {})
            for chunk in map(item.chunk, range(len(item.boxes))):
                boxes.setdefault((chunk.offset, chunk.size), []).append(chunk)
    for name, item in items.items():
        firsts = (chunks[0] for chunks in copies[name].values())
        places = {c.offset: (c.file, c.at, c.length) for c in firsts}
        items[name] = Item(item.path, item.dtype, item.shape, (*copies[name],), places)
    return items, copies


def _compare_counters(
    items: dict[str, Item], copies: _Copies, stored: ChunkFiles
) -> None:
    """Compare all copies of one counter in each set of files that has any."""
    chosen = {
        (optimizer, item.chunk().file): name
        for name, item in items.items()
        if (optimizer := optimizer_of(name, item)) is not None
    }
    for name in chosen.values():
        item, (chunks, *_) = items[name], copies[name].values()
        open_all(stored.archive(chunk) for chunk in chunks if not item.is_raw(chunk))
        first, *others = (read_count(stored, name, item, chunk) for chunk in chunks)
        for chunk, count in zip(chunks[1:], others, strict=True):
            if count != first and None not in (count, first):
                path = stored.files.path
                raise two_saves(path(chunks[0].file), first, path(chunk.file), count)


def _is_equal(one: Any, other: Any, files: Files) -> bool:
    if type(one) is not type(other):
        return False
    if isinstance(one, WholeTensor):
        return _fingerprint(one, files) == _fingerprint(other, files)
    if isinstance(one, dict):
        return _is_equal([*one.items()], [*other.items()], files)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(
            _is_equal(a, b, files) for a, b in zip(one, other, strict=True)
        )
    if isinstance(one, Record):  # A load refuses it, whatever it holds.
        return bool(one.name == other.name)
    if hasattr(one, "tobytes"):
        return bool(one.tobytes() == other.tobytes())
    return repr(one) == repr(other) or bool(one == other)


_COMPARED_BYTES = 16 << 10


def _fingerprint(tensor: WholeTensor, files: Files) -> tuple[Any, ...]:
    blob = tensor.blob
    content: int | bytes | None = blob.crc
    if content is None:
        start = blob.part(0, min(blob.size, _COMPARED_BYTES))
        (content,) = read_blobs(files.storage, [start])
    return tensor.dtype, tensor.shape, tensor.offset, tensor.strides, content
