"""What a ``.metadata`` file says: each item's place in the tree and in the files."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import chain
from math import prod
from operator import itemgetter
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
from asyncckpt.format.regions import Box, Shape
from asyncckpt.load.sources.contents import check_shape
from asyncckpt.load.sources.dcp.runs import UNKEPT, Entries, Place, Runs
from asyncckpt.load.sources.files import Blob, Files, convert
from asyncckpt.load.sources.unpickle import Record, unpickle
from asyncckpt.threads import in_parallel

NAME = ".metadata"
_OF_RANK = re.compile(r"__([0-9]{1,9})\.metadata")  # with use_collectives=False
_DATA = re.compile(r"__([0-9]{1,9})_[0-9]+\.distcp")
_INSIDE = re.compile(r"(?:(?!\.\.?/)[^/]+/){0,8}[^/]+")
_VERSION = re.compile(r"1\.0\.[0-9]+")
_MODULE = "torch.distributed.checkpoint.metadata"
_Count = Annotated[int, Meta(ge=0, le=MAX_INT)]
_ONE_BOX: tuple[Box, ...] = (((), ()),)
Path = tuple[str | int, ...]


class Chunk(Struct, frozen=True, gc=False):
    """A box of a tensor, or a Python value, and the bytes that hold it."""

    offset: Shape
    size: Shape
    file: str  # its name in the folder
    at: int
    length: int


class Item(Struct):
    """A tensor or a Python value. Of many chunks, a rank makes only those it reads."""

    path: Path  # in the nested state_dict
    dtype: str  # empty for a Python value, which has one box of no dimensions
    shape: Shape
    boxes: tuple[Box, ...]  # but for empty ones
    places: dict[Shape, Place]  # by a box's offset

    def chunk(self, number: int = 0) -> Chunk:
        offset, size = self.boxes[number]
        return Chunk(offset, size, *self.places[offset])

    def is_raw(self, chunk: Chunk) -> bool:
        """Whether it was saved as safetensors: a torch.save archive is longer."""
        itemsize = ITEMSIZE.get(self.dtype)
        return itemsize is not None and chunk.length == prod(chunk.size) * itemsize


_Places = dict[str, dict[Shape, Place]]  # by the item's name


class _Index(Struct, gc=False):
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


def blob_finder(files: Files) -> Callable[[str], Blob | None]:
    """Find data files by their paths. Amazon's S3 writer spreads them over folders."""

    @cache
    def folder(path: str) -> Files | None:
        if not path:
            return files
        above, _, name = path.rpartition("/")
        parent = folder(above)
        return parent.inside(name) if parent and parent.has_folder(name) else None

    @cache
    def find(path: str) -> Blob | None:
        above, _, name = path.rpartition("/")
        parent = folder(above)
        return parent.blob(name) if parent and parent.has_file(name) else None

    return find


def read(
    files: Files, find: Callable[[str], Blob | None]
) -> tuple[list[dict[str, Item]], int]:
    """Return the items by name, for each metadata file, and the number of ranks."""
    names = [NAME]
    if not files.has_file(NAME) and _ranks(files.entries, _OF_RANK):
        count = max(_ranks(files.entries, _OF_RANK), _ranks(files.entries, _DATA))
        names = [f"__{rank}{NAME}" for rank in range(min(count, MAX_RANKS))]
    if missing := [name for name in names if not files.has_file(name)]:
        raise DamagedCheckpointError(
            f"{_are_missing(files, missing)}. Either the save did not finish, or "
            "the folder was copied without its hidden files, as by `cp folder/*`"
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
        used |= _check_files(files, find, name, places, _has_safetensors(items))
        saves.append(items)
    return saves, max(len(names), _ranks(used, _DATA))


def _ranks(names: Iterable[str], pattern: re.Pattern[str]) -> int:
    matches = filter(None, map(pattern.fullmatch, names))
    return max((int(match[1]) + 1 for match in matches), default=0)


def _are_missing(files: Files, names: list[str]) -> str:
    listed = format_truncated(map(files.path, names), 3)
    return f"{listed} {'is' if len(names) == 1 else 'are'} missing"


def _fields_of_metadata(data: bytes, what: str) -> dict[str, Any]:
    root = unpickle(data, what, shortcut=Runs(data))
    if not (isinstance(root, Record) and root.name == f"{_MODULE}.Metadata"):
        raise DamagedCheckpointError(
            f"{what} is not the metadata of torch.distributed.checkpoint"
        )
    places = root.fields.get("storage_data")
    if isinstance(places, dict) and any(each is UNKEPT for each in places.values()):
        root = unpickle(data, what)  # Two entries share a range.
    fields: dict[str, Any] = root.fields
    version = fields.get("version")  # There was none before torch 2.8.
    if version is not None and not (
        type(version) is str and _VERSION.fullmatch(version)
    ):
        shown = version[:20] if type(version) is str else "?"
        raise NewerFormatError(
            f"{what} is in version {shown} of torch.distributed.checkpoint's format, "
            "which this version does not know. Upgrade asyncckpt."
        )
    return fields


def _places(storage_data: Any, what: str) -> _Places:
    if not isinstance(storage_data, dict):
        raise _other_writer(what)
    places: _Places = defaultdict(dict)
    for key, value in storage_data.items():
        entries = key.all if type(key) is Entries else [_entry(key, value, what)]
        for name, offset, place in entries:
            places[name][offset] = place
    return places


def _entry(key: Any, value: Any, what: str) -> tuple[str, Shape, Place]:
    index = convert(_fields(key), _Index, what)
    try:
        place = convert(_fields(value), _Place, what)
    except DamagedCheckpointError as error:
        if isinstance(value, Record) and value.name.startswith("torch."):
            raise
        raise _other_writer(what) from error
    if place.transform_descriptors:
        raise UnsupportedStateError(
            f"{what} says that its data went through "
            f"{format_truncated(place.transform_descriptors, 3):.100}, so it cannot be "
            "read by range. Load it with dcp.load, and save it again without "
            "_extensions."
        )
    found = place.relative_path, place.offset, place.length
    return index.fqn, index.offset or (), found


def _fields(record: Any) -> dict[str, Any] | None:
    return record.fields if isinstance(record, Record) else None


def _other_writer(what: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{what} is from a StorageWriter that lays out its files in a way of its own. "
        "Load it with that writer's reader, and save it again with FileSystemWriter."
    )


def _has_safetensors(items: dict[str, Item]) -> bool:
    return any(item.is_raw(item.chunk()) for item in items.values() if item.boxes)


def _check_files(
    files: Files,
    find: Callable[[str], Blob | None],
    name: str,
    places: _Places,
    has_safetensors: bool,
) -> set[str]:
    """Check the listing against what the metadata needs, and return those files."""
    ends, lengths = defaultdict[str, int](int), defaultdict[str, int](int)
    for file, at, length in chain.from_iterable(map(dict.values, places.values())):
        lengths[file] += length
        if at + length > ends[file]:
            ends[file] = at + length
    if outside := [file for file in ends if not _INSIDE.fullmatch(file)]:
        raise DamagedCheckpointError(
            f"{files.path(name)} names {outside[0]!r:.100}, which is not in its folder"
        )
    blobs = {file: find(file) for file in ends}
    sizes = {file: blob.size for file, blob in blobs.items() if blob}
    if missing := sorted(ends.keys() - sizes.keys()):
        raise DamagedCheckpointError(_are_missing(files, missing))
    for file, end in ends.items():
        size = sizes[file]
        # Only items that lie end to end say where a file must stop.
        is_exact = lengths[file] == end and not has_safetensors
        if size < end or (size > end and is_exact):
            problem = "is cut short, or is" if size < end else "is too long, so it is"
            raise DamagedCheckpointError(
                f"{files.path(file)} {problem} from another save than {name}: it "
                f"should have {end:,} bytes, and has {size:,}"
            )
    return {file.rpartition("/")[2] for file in ends}


def _items(fields: dict[str, Any], places: _Places, what: str) -> dict[str, Item]:
    described = convert(fields.get("state_dict_metadata"), dict[str, Any], what)
    paths = _paths(fields.get("planner_data"), what)
    box_of = cache(partial(_box, what=what))  # Equal chunks are often one record.
    items = {}
    # The ranks share out the items. Only the paths keep the state_dict's own order.
    for name in filter(described.__contains__, {**paths, **described}):
        dtype, shape, boxes = "", (), _ONE_BOX
        if not _is(described[name], "BytesStorageMetadata"):
            dtype, shape, chunks = _tensor(described[name], name, what)
            boxes = tuple(filter(None, map(box_of, chunks)))
        if not all(map(places[name].__contains__, map(itemgetter(0), boxes))):
            raise DamagedCheckpointError(f"{what} does not say where {name} lies")
        items[name] = Item(paths.get(name, (name,)), dtype, shape, boxes, places[name])
    return items


def _box(record: Record, what: str) -> Box | None:
    box = convert(record.fields, _Box, what)
    return None if 0 in box.sizes else (box.offsets, box.sizes)


def _paths(planner_data: Any, what: str) -> dict[str, Path]:
    """A planner that flattens nothing leaves None here, or data of its own."""
    if isinstance(planner_data, dict) and all(
        type(path) is tuple for path in planner_data.values()
    ):
        return convert(planner_data, dict[str, Path], what)
    return {}


def _is(value: Any, cls: str) -> bool:
    return isinstance(value, Record) and value.name == f"{_MODULE}.{cls}"


def _tensor(record: Any, name: str, what: str) -> tuple[str, Any, list[Record]]:
    if not _is(record, "TensorStorageMetadata"):
        raise DamagedCheckpointError(f"{what} has a malformed entry for {name}")
    match record.fields:
        case {
            "properties": Record(
                state=(Record() as of, *_) | {"dtype": Record() as of}
            ),
            "size": tuple() as shape,
            "chunks": list() as chunks,
        } if {*map(type, chunks)} <= {Record}:
            dtype = of.name.removeprefix("torch.")
        case _:
            raise DamagedCheckpointError(f"{what} has a malformed entry for {name}")
    if dtype not in ITEMSIZE:
        raise UnsupportedStateError(
            f"{what} gives {name} the type {dtype:.40}, which asyncckpt cannot hold. "
            "Load it with dcp.load, and save it again in another type."
        )
    check_shape(dtype, shape, what)
    return dtype, shape, chunks
