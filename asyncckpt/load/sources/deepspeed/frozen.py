"""ZeRO-3's model files: each rank's buffers, and its slices of the frozen weights."""

from __future__ import annotations

from functools import partial
from typing import Any

from asyncckpt.errors import format_truncated
from asyncckpt.load.sources.archives import Archive
from asyncckpt.load.sources.contents import FileTensor, WholeTensor
from asyncckpt.load.sources.deepspeed.errors import refusal, two_saves
from asyncckpt.load.sources.deepspeed.listing import TagFiles
from asyncckpt.load.sources.deepspeed.model_file import ModelFile
from asyncckpt.load.sources.deepspeed.trained import key_of
from asyncckpt.load.sources.deepspeed.vectors import RankFiles, place_one_by_one


class ModelFiles:
    def __init__(self, listing: TagFiles, first: ModelFile, ranks: int) -> None:
        self._first, self._ranks = first, range(ranks)
        self._files = RankFiles(listing, partial(listing.model_name, 0), self._check)
        self._last = self._files[ranks - 1]  # It tells if the first is of another save.

    def frozen_weights(self) -> dict[str, FileTensor]:
        model, found = self._first, dict[str, FileTensor]()
        shapes = model.saved.frozen_param_shapes or {}
        for place in place_one_by_one(shapes, 0, self._ranks):
            key, first = key_of(place.name, model.module), _slice(place.name, model)
            low = model.module.get(key)
            if isinstance(low, WholeTensor) and low.shape == place.shape != (0,):
                found[key] = low  # It was added later, and is not partitioned.
            elif (
                isinstance(first, WholeTensor)
                and first.shape == (place.chunk,)
                and first.dtype == getattr(low, "dtype", first.dtype)
            ):
                alone, own = place._replace(base=0), partial(_slice, place.name)
                found[key] = self._files.cut(alone, first.dtype, own)
            else:
                raise refusal(f"a frozen weight ({key}) that is quantized or on NVMe")
        return found

    def notes(self) -> list[str]:
        first, last = _buffer_crcs(self._first), _buffer_crcs(self._last)
        if names := [name for name, crc in first.items() if last.get(name) != crc]:
            return [
                "The saved ranks had different values of "
                f"{format_truncated(names, 4)}. All are given the first rank's."
            ]
        return []

    def _check(self, rank: int, archive: Archive, path: str) -> ModelFile:
        first = self._first
        if not rank:
            return first
        other = ModelFile(archive, path)
        other.check_same_save(first)
        if other.groups != first.groups or _slices(other) != _slices(first):
            raise two_saves(path, first.path, "they hold different weights")
        return other


def _slice(name: str, model: ModelFile) -> Any:
    return (model.saved.frozen_param_fragments or {}).get(name)


def _slices(model: ModelFile) -> dict[str, Any]:
    return {
        name: (value.dtype, value.shape)
        for name, value in (model.saved.frozen_param_fragments or {}).items()
        if isinstance(value, WholeTensor)
    }


def _buffer_crcs(model: ModelFile) -> dict[str, int | None]:
    keys = (key_of(name, model.module) for name in model.saved.buffer_names)
    return {
        key: value.blob.crc
        for key in keys
        if isinstance(value := model.module.get(key), WholeTensor)
    }
