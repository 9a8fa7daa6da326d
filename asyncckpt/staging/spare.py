"""Lends buffers for files that are on their way from one place to another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from asyncckpt.staging.buffers import Buffer, pool


class SpareBuffers:
    """Buffers that are reused, since fresh pages cost more than a copy."""

    def __init__(self) -> None:
        self._idle: list[Buffer] = []

    @contextmanager
    def lend(self, nbytes: int) -> Iterator[memoryview]:
        """After an error the buffer is dropped: a call may still be using it."""
        buffer = None
        with suppress(IndexError):
            buffer = self._idle.pop()
        if buffer is None or buffer.nbytes < nbytes:
            buffer = pool.allocate(nbytes)
        yield buffer.bytes[:nbytes]
        self._idle.append(buffer)

    def clear(self) -> None:
        self._idle = []
