"""ZeRO-3's frozen weights, of which each rank has a slice in its own model file."""

from __future__ import annotations

from functools import partial
from typing import Any

from asyncckpt.load.sources.archives import Archive
from asyncckpt.load.sources.contents import FileTensor, WholeTensor
from asyncckpt.load.sources.deepspeed.errors import refusal, two_saves
from asyncckpt.load.sources.deepspeed.listing import Listing
from asyncckpt.load.sources.deepspeed.model_file import ModelFile
from asyncckpt.load.sources.deepspeed.trained import key_of
from asyncckpt.load.sources.deepspeed.vectors import RankFiles, place_one_by_one


def frozen_weights(
    listing: Listing, model: ModelFile, ranks: int
) -> dict[str, FileTensor]:
    def check(_: int, archive: Archive, path: str) -> ModelFile:
        other = ModelFile(archive, path)
        other.check_same_save(model)
        if other.groups != model.groups or _slices(other) != _slices(model):
            raise two_saves(path, model.path, "they hold different weights")
        return other

    files = RankFiles(listing, partial(listing.model_name, 0), check)
    if ranks > 1:
        files[ranks - 1]  # It tells if the first one is of another save.
    found: dict[str, FileTensor] = {}
    shapes = model.saved.frozen_param_shapes or {}
    for place in place_one_by_one(shapes, 0, range(ranks)):
        key, first = key_of(place.name, model.module), _slice(place.name, model)
        low = model.module.get(key)
        if isinstance(low, WholeTensor) and low.shape == place.shape != (0,):
            found[key] = low  # It was added to the model later, and is not partitioned.
        elif (
            isinstance(first, WholeTensor)
            and first.shape == (place.chunk,)
            and first.dtype == getattr(low, "dtype", first.dtype)
        ):
            alone = place._replace(base=0)
            found[key] = files.cut(alone, first.dtype, partial(_slice, place.name))
        else:
            raise refusal(f"a frozen weight ({key}) that is quantized or on NVMe")
    return found


def _slice(name: str, model: ModelFile) -> Any:
    return (model.saved.frozen_param_fragments or {}).get(name)


def _slices(model: ModelFile) -> dict[str, Any]:
    return {
        name: (value.dtype, value.shape)
        for name, value in (model.saved.frozen_param_fragments or {}).items()
        if isinstance(value, WholeTensor)
    }
