"""Reads the folders of torch.distributed.checkpoint, saved on any number of ranks."""

from __future__ import annotations

from typing import Any

from asyncckpt.load.sources.archives import open_all
from asyncckpt.load.sources.contents import Contents
from asyncckpt.load.sources.dcp import hub_shards, metadata, replicas
from asyncckpt.load.sources.dcp.chunks import ChunkFiles
from asyncckpt.load.sources.dcp.counters import Counters
from asyncckpt.load.sources.dcp.tree import nest
from asyncckpt.load.sources.files import Files
from asyncckpt.threads import collector_paused

TOOL = "torch.distributed.checkpoint"


def recognises(files: Files) -> bool:
    return hub_shards.recognises(files) or metadata.recognises(files)


def read(files: Files) -> Contents:
    if not metadata.recognises(files):
        return hub_shards.read(files, TOOL)
    with collector_paused():
        stored = ChunkFiles(files)
        saves, world_size = metadata.read(files, stored.find)
        items, notes = replicas.merge(saves, stored)
        counters = Counters(items, stored)
        values = {
            name: stored.archive(item.chunk())
            for name, item in items.items()
            if not item.dtype
        }
        open_all([*values.values(), *counters.sample()])
        counters.check_sample()
        leaves: dict[str, Any] = {
            name: values[name].value
            if name in values
            else stored.tensor(name, item, counters.check_for(name))
            for name, item in items.items()
        }
        state = nest(((items[name].path, leaves[name]) for name in items), files)
    return Contents(TOOL, state, world_size=world_size, notes=[*notes, *counters.notes])
