"""Holds a rank's share, checked, until the ranks have voted."""

from __future__ import annotations

from collections.abc import Sequence

from asyncckpt import room
from asyncckpt.format.pieces import Want
from asyncckpt.load import transfer
from asyncckpt.load.reader import Reader, require_room
from asyncckpt.load.windows import fit_window
from asyncckpt.memory import Buffer, pool


def fresh_bytes(wants: Sequence[Want]) -> int:
    """The host memory of the tensors that are made for this load."""
    sizes = {id(w.data): w.data.nbytes for w in wants if not w.live and w.data.is_cpu}
    return sum(sizes.values())


def free_address_space(checkpoint_bytes: int) -> None:
    """Free the idle buffers if ``ulimit`` might leave none for a load's new tensors."""
    if room.address_space() < checkpoint_bytes + room.THREAD_BYTES:
        pool.clear()


class Staging:
    """``check``, vote, ``apply``, and in any case ``release``.

    ``save_bytes`` is what a save will need, so that one buffer can serve both.
    """

    def __init__(self, reader: Reader, wants: Sequence[Want], save_bytes: int) -> None:
        self._reader, self._save_bytes = reader, save_bytes
        fresh = fresh_bytes(wants)
        if fresh and not room.has_room(0, fresh):
            pool.clear()  # The new tensors need the memory more than an idle buffer.
        require_room(
            fresh, "The state that this job has no tensors for yet", mapped=True
        )
        self._spans = reader.plan(wants)
        total = transfer.buffer_bytes(self._spans)
        buffer = pool.take(total)
        if buffer is None:
            # A buffer that is kept gets filled later, with no further check.
            sizes = (max(total, save_bytes), total)
            size = next((n for n in sizes if room.has_room(n, fresh)), None)
            if size is None:
                self._spans, size = fit_window(
                    self._spans,
                    transfer.window_bytes(self._spans),
                    reader.manifest.block_bytes,
                    fresh,
                )
            buffer = Buffer(size)
            room.Claim(size).keep_with(buffer)
        self._buffer = buffer
        self._holds_all = buffer.nbytes >= transfer.buffer_bytes(self._spans)

    def check(self) -> None:
        """Read and check everything. Fill only the memory that nothing uses yet."""
        for batch in transfer.batches(self._spans, self._buffer):
            transfer.receive(self._reader, batch, self._buffer)

    def apply(self) -> None:
        if self._holds_all:
            transfer.fill(self._spans, self._buffer, live=True)
            return
        spans = [s for s in self._spans if any(copy.want.live for copy in s.copies)]
        for batch in transfer.batches(spans, self._buffer):
            transfer.fetch(self._reader, batch, self._buffer)
            transfer.fill(batch, self._buffer, live=True)

    def release(self) -> None:
        too_large = self._buffer.nbytes > 1.1 * self._save_bytes
        if too_large or self._reader.storage.abandoned:
            self._buffer.free()
        else:
            pool.give_back(self._buffer)
        self._spans = []
        del self._buffer
