"""Reads what ``HuggingFaceStorageWriter(save_distributed=True)`` writes.

Those are safetensors files, whose headers say where in the whole each tensor lies.
transformers writes them for ``save_pretrained(distributed_checkpoint=True)``.
"""

from __future__ import annotations

import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from math import prod
from typing import Annotated

from msgspec import Meta, Struct, field

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.limits import MAX_INT
from asyncckpt.format.regions import Region, Shape
from asyncckpt.load.sources import configs, safetensors
from asyncckpt.load.sources.contents import Contents, CutTensor, Part, WholeTensor
from asyncckpt.load.sources.dcp.tiling import Tiling, flaw_of
from asyncckpt.load.sources.files import Files, parse_json, read_blobs

_SHARD = re.compile(r"shard-([0-9]{5})-model-[0-9]{5}-of-[0-9]{5}\.safetensors")
_Pieces = list[tuple[Shape, WholeTensor]]  # each with its offset


class _Metadata(Struct):
    sharding: str = field(name="DCP_SHARDING_INFO")


class _Header(Struct):
    metadata: _Metadata = field(name="__metadata__")


class _Sharding(Struct):
    saved_offsets: tuple[Annotated[int, Meta(ge=0, le=MAX_INT)], ...]


def recognises(files: Files) -> bool:
    return any(map(_SHARD.fullmatch, files.entries))


def read(files: Files, tool: str) -> Contents:
    ranks = {n: int(m[1]) for n in sorted(files.entries) if (m := _SHARD.fullmatch(n))}
    pieces = _pieces(files, list(ranks))
    world_size = max(*ranks.values(), 1)
    absent = min({*range(1, world_size + 2)} - {*ranks.values()})
    state = {
        key: _tensor(key, each, files.path(f"shard-{absent:05}-*"))
        for key, each in pieces.items()
    }
    _check_vocabulary(files, state, files.path(f"shard-{absent:05}-*"))
    description = configs.describe(files, state, False)
    return Contents(
        f"{tool}, as safetensors",
        {"model": state},
        {"model": "model"},
        world_size=world_size,
        exports={"model": description} if description else {},
        notes=[
            f"The files of {world_size} ranks were found, and none says how many there "
            "were. If the last rank's are missing, the tensors are cut short."
        ],
    )


def _check_vocabulary(files: Files, state: dict[str, CutTensor], absent: str) -> None:
    """Only a config can show that the last rank's pieces are missing."""
    config = None
    with suppress(DamagedCheckpointError):  # A bad config hinders only an export.
        config = configs.read_config(files, configs.CONFIG)
    rows = (config or {}).get("vocab_size")
    longest = max((n for tensor in state.values() for n in tensor.shape), default=0)
    if type(rows) is int and longest < rows:
        raise DamagedCheckpointError(
            f"no tensor has the {rows:,} rows of the vocab_size in {configs.CONFIG}. "
            f"Perhaps {absent} is missing"
        )


def _pieces(files: Files, names: list[str]) -> dict[str, _Pieces]:
    blobs, paths = list(map(files.blob, names)), list(map(files.path, names))
    tables = safetensors.read_headers(files.storage, blobs, paths)
    ends = (
        min((tensor.blob.at for tensor in table.values()), default=blob.size)
        for table, blob in zip(tables, blobs, strict=True)
    )
    ranges = [blob.part(8, end - 8) for blob, end in zip(blobs, ends, strict=True)]
    pieces = defaultdict[str, _Pieces](list)
    headers = read_blobs(files.storage, ranges)
    for path, table, header in zip(paths, tables, headers, strict=True):
        what = f"the header of {path}"
        text = parse_json(header, _Header, what).metadata.sharding
        places = parse_json(text.encode(), dict[str, _Sharding], what)
        for key, tensor in table.items():
            if key not in places or len(places[key].saved_offsets) != len(tensor.shape):
                raise DamagedCheckpointError(f"{what} does not say where {key} lies")
            pieces[key].append((places[key].saved_offsets, tensor))
    return pieces


def _tensor(key: str, pieces: _Pieces, absent: str) -> CutTensor:
    """No file has the whole shape. It is as far as the pieces reach."""
    first = pieces[0][1]
    for _, each in pieces:
        if (each.dtype, len(each.shape)) != (first.dtype, len(first.shape)):
            raise DamagedCheckpointError(
                f"{first.blob.file} and {each.blob.file} are from two different saves: "
                f"they disagree on the type or the dimensions of {key}"
            )
    shape = tuple(
        max(offset[dim] + each.shape[dim] for offset, each in pieces)
        for dim in range(len(first.shape))
    )
    pieces = [piece for piece in pieces if 0 not in piece[1].shape]
    boxes = [(offset, each.shape) for offset, each in pieces]
    if flaw := flaw_of(shape, boxes):
        cause = f"{absent} is missing" if "gap" in flaw else "it has files of two saves"
        raise DamagedCheckpointError(f"the chunks of {key} {flaw}. Perhaps {cause}")
    return CutTensor(first.dtype, shape, partial(_parts, Tiling(shape, boxes), pieces))


def _parts(tiling: Tiling, pieces: _Pieces, wanted: Region) -> list[Part]:
    def part(offset: Shape, tensor: WholeTensor) -> Part:
        return Part(Region(offset, tensor.shape, 0, prod(tensor.shape)), lambda: tensor)

    return [part(*pieces[number]) for number in tiling.touched(wanted)]
