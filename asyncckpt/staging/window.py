"""Stages a share through a smaller buffer. Training waits until the last file is in."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from queue import SimpleQueue

import torch
from torch import Tensor

from asyncckpt.format import shards
from asyncckpt.format.pieces import State
from asyncckpt.format.regions import whole
from asyncckpt.staging import cuda, pinning
from asyncckpt.staging.buffers import Buffer, pool
from asyncckpt.staging.copies import CopyBatch
from asyncckpt.staging.plan import BufferPlan
from asyncckpt.staging.stager import Stager

_FEWEST_SLOTS, _USUAL_SLOTS = 8, 16
_GOOD_FILE_BYTES = 32 << 20  # Smaller files cost more in requests than slots gain.
_READ_BYTES = 4 << 20


def slot_bytes(window: int) -> int:
    """Return the size of a window's files.

    It is a power of two, so that it stays the same when the free memory changes a
    little, and the store can go on copying frozen files.
    """
    most = max(window // _USUAL_SLOTS, min(window // _FEWEST_SLOTS, _GOOD_FILE_BYTES))
    return min(max(1 << most.bit_length() >> 1, 2 * shards.PAGE), shards.FILE_BYTES)


class Window(Stager):
    """The buffer is cut into slots. When a file is written, the next takes its slot.

    One background thread makes every copy, while training is held in `save` or at the
    fence. Each thread that copies would start its own team of torch's threads.
    """

    def __init__(
        self,
        state: State,
        plan: BufferPlan,
        buffer: Buffer,
        timeout: float,
        nbytes: int,
    ) -> None:
        super().__init__(state, plan, buffer, timeout)
        assert plan.slot_bytes
        can_wait = [all(b.is_deferred for b in each) for each in self._batches.of_file]
        self.order = sorted(range(len(can_wait)), key=can_wait.__getitem__)
        self._urgent = self.order[: can_wait.count(False)]
        self._waiting = deque(self.order)
        self._slots = range(0, nbytes - plan.slot_bytes + 1, plan.slot_bytes)
        self._first = set(self.order[: len(self._slots)])  # filled before any write
        self._slot_of: dict[int, int] = {}
        self._free: SimpleQueue[int | None] = SimpleQueue()  # None ends the filling
        self._filling = threading.Lock()  # The writers fill if no thread is to be had.
        self._scratch: Buffer | None = None

    def await_urgent(self) -> None:
        self._await_staged(self._urgent)
        self._fence_gpus(self._urgent)

    def read(self, file: int, start: int, stop: int) -> Iterator[memoryview]:
        if file in self._first:
            yield self._await_file(file)[start:stop]
            return
        # The file has no slot until one is written, so training cannot have passed it.
        base = self.plan.files[file][1]
        for view in self._live_parts(file, base + start, base + stop):
            yield self._fetch(view)

    def release(self, *, in_use: bool = False) -> None:
        super().release()  # `_reuse` says why an abandoned upload does not matter.
        self._scratch = None

    @property
    def _is_long(self) -> bool:
        return True

    def _is_late(self, batch: CopyBatch) -> bool:
        return True

    def _start(self) -> None:
        self._buffer.plan = self.plan
        for device in {batch.device for batch in self._batches.all if batch.is_on_gpu}:
            cuda.follow_training(device)

    def _fill_ahead(self) -> None:
        for slot in self._slots:
            self._fill_next(slot)
        while self._filler and self._waiting:
            if (free := self._free.get()) is None:
                return
            self._fill_next(free)

    def _stop(self, error: BaseException | None = None) -> None:
        super()._stop(error)
        self._free.put(None)

    def _await_staged(self, files: Sequence[int]) -> None:
        """The save's own deadlines end this wait, since a failure sets every flag."""
        if files:
            self._filled[files[-1]].wait()

    def _await_file(self, number: int) -> memoryview:
        self._await_staged([number])
        self._raise_if_stopped()
        self._await_gpus(number, self._timeout)
        slot = self._slot_of[number]
        return self._buffer.bytes[slot : slot + self.plan.files[number][0].size]

    def _reuse(self, number: int) -> None:
        # An upload that was given up may still read the slot. It has a name of its own,
        # which no index holds.
        (self._free.put if self._filler else self._fill_next)(self._slot_of.pop(number))

    def _fill_next(self, slot: int) -> None:
        with self._filling:
            if self._is_stopped or not self._waiting:
                return
            number, buffer = self._waiting.popleft(), self._buffer
            shard, start = self.plan.files[number]
            buffer.bytes[slot : slot + len(shard.header)] = shard.header
            for batch in self._batches.of_file[number]:
                with pinning.in_background(batch.device):
                    self._copy(batch, batch.targets(buffer, slot - start), beside=True)
            self._slot_of[number] = slot
            self._filled[number].set()

    def _live_parts(self, file: int, start: int, stop: int) -> Iterator[Tensor]:
        """Yield views of the live memory that goes to these bytes of the plan."""
        while start < stop:
            self._raise_if_stopped()
            for batch in self._batches.of_file[file]:
                index = bisect_right(batch.copies, start, key=lambda c: c.to) - 1
                copy = batch.copies[index]
                if copy.to <= start < copy.to + copy.nbytes:
                    break
            view = self._views[batch][index]
            end = min(stop, copy.to + copy.nbytes, start + _READ_BYTES)
            first, last = ((at - copy.to) // view.itemsize for at in (start, end))
            for offset, size in whole(copy.size).between(first, last).boxes():
                slices = (slice(a, a + n) for a, n in zip(offset, size, strict=True))
                yield view[tuple(slices)]
            start = end

    def _fetch(self, view: Tensor) -> memoryview:
        scratch = self._scratch = self._scratch or pool.allocate(_READ_BYTES)
        target = scratch.typed(view.dtype)[: view.numel()].view(view.shape)
        with torch.no_grad(), pinning.in_background(view.device):
            if view.device.type == "cuda":
                pinning.pin(scratch, view.device)
                copying = cuda.Copying(view.device, [target], [view], beside=True)
                pool.being_filled[copying] = scratch
                copying.start()
                copying.wait(self._timeout)
                pool.being_filled.pop(copying, None)
            else:
                target.copy_(view)
        return scratch.bytes[: target.nbytes]
