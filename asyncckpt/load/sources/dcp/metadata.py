"""What a ``.metadata`` file says: each item's place in the tree and in the files."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from math import prod
from typing import Annotated, Any

from msgspec import Meta, Struct

from asyncckpt.errors import (
    DamagedCheckpointError,
    NewerFormatError,
    UnsupportedStateError,
    format_truncated,
)
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.limits import MAX_INT, MAX_JSON_BYTES, MAX_RANKS
from asyncckpt.format.regions import Shape
from asyncckpt.load.sources.contents import check_shape
from asyncckpt.load.sources.files import Files, convert
from asyncckpt.load.sources.unpickle import Record, unpickle
from asyncckpt.threads import in_parallel

NAME = ".metadata"
_OF_RANK = re.compile(r"__([0-9]{1,9})\.metadata")  # with use_collectives=False
_DATA = re.compile(r"__([0-9]{1,9})_[0-9]+\.distcp")
_VERSION = re.compile(r"1\.0\.[0-9]+")
_MODULE = "torch.distributed.checkpoint.metadata"
_Count = Annotated[int, Meta(ge=0, le=MAX_INT)]
Path = tuple[str | int, ...]


class Chunk(Struct, frozen=True, gc=False):
    """A box of a tensor, or a Python value, and the bytes that hold it."""

    offset: Shape
    size: Shape
    file: str  # its name in the folder
    at: int
    length: int


class Item(Struct, gc=False):
    path: Path  # in the nested state_dict
    dtype: str  # empty for a Python value
    shape: Shape
    chunks: list[Chunk]  # but for empty ones

    def is_raw(self, chunk: Chunk) -> bool:
        """Whether it was saved as safetensors: a torch.save archive is longer."""
        itemsize = ITEMSIZE.get(self.dtype)
        return itemsize is not None and chunk.length == prod(chunk.size) * itemsize


class _Index(Struct, frozen=True, gc=False):
    fqn: str
    offset: tuple[_Count, ...] | None = None


class _Place(Struct, gc=False, forbid_unknown_fields=True):
    relative_path: str
    offset: _Count
    length: _Count
    transform_descriptors: list[str] | None = None


class _Box(Struct, gc=False):
    offsets: tuple[_Count, ...]
    sizes: tuple[_Count, ...]


def recognises(files: Files) -> bool:
    return any(
        (name == NAME or name.endswith(".distcp") or _OF_RANK.fullmatch(name))
        and not entry.is_folder
        for name, entry in files.entries.items()
    )


def read(files: Files) -> tuple[list[dict[str, Item]], int]:
    """Return the items by name, for each metadata file, and the number of ranks."""
    names = [NAME]
    if not files.has_file(NAME) and _ranks(files.entries, _OF_RANK):
        count = max(_ranks(files.entries, _OF_RANK), _ranks(files.entries, _DATA))
        names = [f"__{rank}{NAME}" for rank in range(min(count, MAX_RANKS))]
    if missing := [name for name in names if not files.has_file(name)]:
        raise DamagedCheckpointError(
            f"{_are_missing(files, missing)}. It is written last, so the save may "
            "not have finished"
        )
    pickles = in_parallel(
        lambda name: files.read(name, MAX_JSON_BYTES),
        names,
        files.storage.read_concurrency,
    )
    saves, used = [], set[str]()
    for name, data in zip(names, pickles, strict=True):
        fields = _fields_of_metadata(data, files.path(name))
        places = _places(fields.get("storage_data"), files.path(name))
        items = _items(fields, places, files.path(name))
        used |= _check_files(files, name, places.values(), _has_safetensors(items))
        saves.append(items)
    return saves, max(len(names), _ranks(used, _DATA))


def _ranks(names: Iterable[str], pattern: re.Pattern[str]) -> int:
    matches = filter(None, map(pattern.fullmatch, names))
    return max((int(match[1]) + 1 for match in matches), default=0)


def _are_missing(files: Files, names: list[str]) -> str:
    listed = format_truncated(map(files.path, names), 3)
    return f"{listed} {'is' if len(names) == 1 else 'are'} missing"


def _fields_of_metadata(data: bytes, what: str) -> dict[str, Any]:
    root = unpickle(data, what)
    if not (isinstance(root, Record) and root.name == f"{_MODULE}.Metadata"):
        raise DamagedCheckpointError(
            f"{what} is not the metadata of torch.distributed.checkpoint"
        )
    version = root.fields.get("version")  # There was none before torch 2.8.
    if version is not None and not (
        type(version) is str and _VERSION.fullmatch(version)
    ):
        shown = version[:20] if type(version) is str else "?"
        raise NewerFormatError(
            f"{what} is in version {shown} of torch.distributed.checkpoint's format, "
            "which this version does not know. Upgrade asyncckpt."
        )
    return root.fields


def _fields(records: Any, what: str) -> list[dict[str, Any]]:
    if not (type(records) is list and {*map(type, records)} <= {Record}):
        raise DamagedCheckpointError(f"{what} is malformed")
    return [record.fields for record in records]


def _places(storage_data: Any, what: str) -> dict[_Index, _Place]:
    if not isinstance(storage_data, dict):
        raise _other_writer(what)
    indexes = convert(_fields(list(storage_data), what), list[_Index], what)
    try:
        found = _fields(list(storage_data.values()), what)
        places = convert(found, list[_Place], what)
    except DamagedCheckpointError as error:
        if all(_is_torchs(record) for record in storage_data.values()):
            raise
        raise _other_writer(what) from error
    for place in places:
        if place.transform_descriptors:
            raise UnsupportedStateError(
                f"{what} says that its data went through "
                f"{format_truncated(place.transform_descriptors, 3):.100}, so it "
                "cannot be read by range. Load it with dcp.load, and save it again "
                "without _extensions."
            )
    return dict(zip(indexes, places, strict=True))


def _is_torchs(value: Any) -> bool:
    return isinstance(value, Record) and value.name.startswith("torch.")


def _other_writer(what: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{what} is from a StorageWriter that lays out its files in a way of its own. "
        "Load it with that writer's reader, and save it again with FileSystemWriter."
    )


def _has_safetensors(items: dict[str, Item]) -> bool:
    return any(item.is_raw(item.chunks[0]) for item in items.values() if item.chunks)


def _check_files(
    files: Files, name: str, places: Iterable[_Place], has_safetensors: bool
) -> set[str]:
    """Check the listing against what the metadata needs, and return those files."""
    ends, lengths = dict[str, int](), Counter[str]()
    for place in places:
        file, end = place.relative_path, place.offset + place.length
        lengths[file] += place.length
        if end >= ends.get(file, 0):
            ends[file] = end
    if outside := [file for file in ends if "/" in file or file in ("", ".", "..")]:
        raise DamagedCheckpointError(
            f"{files.path(name)} names {outside[0]!r:.100}, which is not in its folder"
        )
    if missing := sorted(file for file in ends if not files.has_file(file)):
        raise DamagedCheckpointError(_are_missing(files, missing))
    for file, end in ends.items():
        size = files.blob(file).size
        # Only items that lie end to end say where a file must stop.
        is_exact = lengths[file] == end and not has_safetensors
        if size < end or (size > end and is_exact):
            problem = "is cut short, or is" if size < end else "is too long, so it is"
            raise DamagedCheckpointError(
                f"{files.path(file)} {problem} from another save than {name}: it "
                f"should have {end:,} bytes, and has {size:,}"
            )
    return set(ends)


def _items(
    fields: dict[str, Any], places: dict[_Index, _Place], what: str
) -> dict[str, Item]:
    described = convert(fields.get("state_dict_metadata"), dict[str, Any], what)
    paths = _paths(fields.get("planner_data"), what)
    items = {}
    # The ranks share out the items. Only the paths keep the state_dict's own order.
    for name in {**paths, **described}:
        if name not in described:
            continue
        record, dtype, shape = described[name], "", ()
        boxes: list[tuple[Shape | None, Shape]] = [(None, ())]
        if not _is(record, "BytesStorageMetadata"):
            dtype, shape, boxes = _tensor(record, name, what)
        chunks = []
        for offset, size in boxes:
            if not (place := places.get(_Index(name, offset))):
                raise DamagedCheckpointError(f"{what} does not say where {name} lies")
            file, at = place.relative_path, place.offset
            chunks.append(Chunk(offset or (), size, file, at, place.length))
        items[name] = Item(paths.get(name, (name,)), dtype, shape, chunks)
    return items


def _paths(planner_data: Any, what: str) -> dict[str, Path]:
    """A planner that flattens nothing leaves None here, or data of its own."""
    if isinstance(planner_data, dict) and all(
        type(path) is tuple for path in planner_data.values()
    ):
        return convert(planner_data, dict[str, Path], what)
    return {}


def _is(value: Any, cls: str) -> bool:
    return isinstance(value, Record) and value.name == f"{_MODULE}.{cls}"


def _tensor(record: Any, name: str, what: str) -> tuple[str, Any, list[Any]]:
    if not _is(record, "TensorStorageMetadata"):
        raise DamagedCheckpointError(f"{what} has a malformed entry for {name}")
    match record.fields:
        case {
            "properties": Record(
                state=(Record() as of, *_) | {"dtype": Record() as of}
            ),
            "size": tuple() as shape,
            "chunks": chunks,
        }:
            dtype = of.name.removeprefix("torch.")
        case _:
            raise DamagedCheckpointError(f"{what} has a malformed entry for {name}")
    if dtype not in ITEMSIZE:
        raise UnsupportedStateError(
            f"{what} gives {name} the type {dtype:.40}, which asyncckpt cannot hold. "
            "Load it with dcp.load, and save it again in another type."
        )
    check_shape(dtype, shape, what)
    boxes = convert(_fields(chunks, what), list[_Box], what)
    return dtype, shape, [(b.offsets, b.sizes) for b in boxes if 0 not in b.sizes]
