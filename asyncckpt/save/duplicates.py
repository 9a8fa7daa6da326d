"""Leaves out of a rank's files the tensors that another rank stores."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from asyncckpt.format import shards
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.manifest import Stored
from asyncckpt.save.plan import SavePlan


class FilesToWrite:
    """A plan's files, without the ``dropped`` tensors and any file that they fill."""

    def __init__(self, plan: SavePlan, dropped: Collection[str]) -> None:
        self._plan, self._dropped = plan, dropped
        self.shards = {n: shard for n, (shard, _) in enumerate(plan.files)}  # by number
        self.pieces = plan.pieces
        self._moved: set[int] = set()
        if dropped:
            self._drop()
        self.tensor_bytes = sum(s.size - len(s.header) for s in self.shards.values())

    @contextmanager
    def contents(self, number: int, data: memoryview) -> Iterator[memoryview]:
        """Yield a staged file's bytes. To close its gaps, this moves them, once."""
        (planned, _), shard = self._plan.files[number], self.shards[number]
        if shard is planned:
            yield data
            return
        array = np.frombuffer(data, np.uint8)
        kept = (at for t, _, at in planned.parts if t.name not in self._dropped)
        for source, (tensor, region, at) in zip(kept, shard.parts, strict=True):
            if source != at and number not in self._moved:
                nbytes = region.numel * ITEMSIZE[tensor.dtype]
                array[at : at + nbytes] = array[source : source + nbytes]
        self._moved.add(number)
        try:
            data[: len(shard.header)] = shard.header
            yield data[: shard.size]
        finally:  # The next snapshot relies on the headers being there.
            data[: len(planned.header)] = planned.header

    def _drop(self) -> None:
        for number, shard in self.shards.items():
            if any(tensor.name in self._dropped for tensor, _, _ in shard.parts):
                self.shards[number] = shards.without(shard, self._dropped)
        self.shards = {n: shard for n, shard in self.shards.items() if shard.parts}
        self.pieces = {}
        for file, shard in enumerate(self.shards.values()):
            for tensor, region, at in shard.parts:
                self.pieces.setdefault(tensor.name, []).append(Stored(file, at, region))
