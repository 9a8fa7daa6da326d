"""Keeps the ranks' random generators in step across a change of the world size."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import broadcast_object_list, gather_object

from asyncckpt.integrations.interface import rng


@contextmanager
def kept_in_step(saved_ranks: int | None, ranks: int) -> Iterator[None]:
    """Give all ranks rank 0's state of each host generator that they had in common.

    Trainer seeds its ranks alike, and ``group_by_length`` relies on that: each rank
    shuffles by itself, and takes its share of what must be one order.
    """
    if ranks == 1 or saved_ranks in (None, ranks):
        yield
        return
    generators = list(rng.host_generators().values())
    before = gather_object([[zlib.crc32(rng.pack(each)) for each in generators]])
    yield
    states = broadcast_object_list([rng.pack(each) for each in generators])
    for generator, state, *marks in zip(generators, states, *before, strict=True):
        if len(set(marks)) == 1:
            rng.unpack(generator, state)
