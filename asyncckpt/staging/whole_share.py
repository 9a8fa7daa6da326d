"""Stages a share that fits its buffer. Training never waits for storage."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from asyncckpt.format import shards
from asyncckpt.format.pieces import State
from asyncckpt.interrupts import always
from asyncckpt.staging import cuda, host_memory
from asyncckpt.staging.buffers import Buffer
from asyncckpt.staging.copies import CopyBatch
from asyncckpt.staging.plan import BufferPlan
from asyncckpt.staging.stager import Stager

# A write takes more of a core than the copy of its bytes. With no core to spare, only
# this part of the share is written during the call.
_AHEAD_SHARE = 1 / 64


class WholeShare(Stager):
    """Each file has a place of its own, where the plan says.

    The training thread makes or enqueues the copies, except deferred ones on the host.
    """

    def __init__(
        self, state: State, plan: BufferPlan, buffer: Buffer, timeout: float
    ) -> None:
        super().__init__(state, plan, buffer, timeout)
        self.order = range(len(plan.files))
        on_host = [batch for batch in self._batches.all if not batch.is_on_gpu]
        self._now = [batch for batch in on_host if not batch.is_deferred]
        self._deferred = [batch for batch in on_host if batch.is_deferred]
        self._targets: dict[CopyBatch, list[Tensor]] = {}
        self._ahead = set(self.order)  # the files that may be written during the call
        if self._is_long and not _has_spare_cores():
            self._ahead = _smallest_files(plan)
            self.order = sorted(self.order, key=lambda n: n not in self._ahead)
            self._now.sort(key=lambda batch: batch.file not in self._ahead)

    def copy_rest(self) -> None:
        self._copy_now(self._now)

    def read(self, file: int, start: int, stop: int) -> Iterator[memoryview]:
        yield self._await_file(file)[start:stop]

    def yield_to_call(self) -> None:
        if len(self._ahead) < len(self.order):
            self._call_ended.wait(self._timeout)

    def release(self, *, in_use: bool = False) -> None:
        super().release(in_use=in_use)
        self._targets = {}

    @property
    def _is_long(self) -> bool:
        # The writer takes the GIL from the call, which pays only beside long copies.
        return sum(batch.nbytes for batch in self._now) > shards.FILE_BYTES

    def _is_late(self, batch: CopyBatch) -> bool:
        return batch.is_deferred

    def _start(self) -> None:
        buffer, plan = self._buffer, self.plan
        if buffer.plan is not plan:
            buffer.plan = None  # in case of an interrupt among the headers
            for shard, start in plan.files:
                buffer.bytes[start : start + len(shard.header)] = shard.header
            buffer.plan = plan
        self._targets = self._batches.targets(buffer)
        # GPUs first, so that their copies run while the CPU makes its own.
        on_gpu = [batch for batch in self._batches.all if batch.is_on_gpu]
        for batch in (each for each in on_gpu if not each.is_deferred):
            self._copy_in_place(batch)
        for device in {batch.device for batch in on_gpu if batch.is_deferred}:
            cuda.follow_training(device)
        for batch in (each for each in on_gpu if each.is_deferred):
            self._copy_in_place(batch)
        self._copy_now(self._now[:1] if self._is_long else self._now)

    def _fill_ahead(self) -> None:
        if self._deferred:
            self._await(self._call_ended)
        for batch in self._deferred:
            self._copy_in_place(batch)

    def _await_file(self, number: int) -> memoryview:
        if number not in self._ahead:
            self.yield_to_call()
        self._await(self._filled[number])
        self._await_gpus(number, self._timeout)
        shard, start = self.plan.files[number]
        return self._buffer.bytes[start : start + shard.size]

    def _copy_now(self, batches: list[CopyBatch]) -> None:
        """Copy those that are not copied yet. A signal handler may call it again."""
        with always(partial(setattr, self, "_call_is_copying", self._call_is_copying)):
            self._call_is_copying = True
            for batch in batches:
                self._copy_in_place(batch)

    def _copy_in_place(self, batch: CopyBatch) -> None:
        self._copy(batch, self._targets.get(batch, []), beside=batch.is_deferred)
        if self._views.keys().isdisjoint(self._batches.of_file[batch.file]):
            self._filled[batch.file].set()


def _smallest_files(plan: BufferPlan) -> set[int]:
    by_size = sorted((shard.size, n) for n, (shard, _) in enumerate(plan.files))
    totals = accumulate(size for size, _ in by_size)
    count = sum(total <= plan.buffer_bytes * _AHEAD_SHARE for total in totals)
    return {number for _, number in by_size[: max(count, 1)]}


def _has_spare_cores() -> bool:
    """Whether each rank on the node has a core beyond those that it copies with."""
    busy = (torch.get_num_threads() + 1) * host_memory.ranks_on_node()
    return (os.cpu_count() or 1) >= busy
