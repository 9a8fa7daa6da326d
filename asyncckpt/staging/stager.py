"""Turns a plan into filled files in host memory, which the writer takes one by one.

Inside `save`, the training thread calls `start`, `copy_rest`, `await_urgent` and then
`seal`, or else `give_up`. It calls `fence` before each step of an optimizer. Once
`start` has returned, the background calls `fill_ahead`, `read`, `file`, `check` and
`release`. The training thread takes no lock here, so an interrupt can leave none held.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy
import torch
from torch import Tensor

from asyncckpt.errors import CheckpointError, UsageError, format_truncated
from asyncckpt.format.pieces import EXACT_KINDS, State
from asyncckpt.staging import changes, cuda, host_memory, pinning
from asyncckpt.staging.buffers import Buffer, pool
from asyncckpt.staging.checksums import Checksums
from asyncckpt.staging.copies import CopyBatch, batches_of
from asyncckpt.staging.plan import BufferPlan
from asyncckpt.staging.replicas import ReplicaSample
from asyncckpt.threads import Flag, Task

_LAST_WAIT_SECONDS = 10.0


class Stager(ABC):
    """One save's use of a host buffer. ``timeout`` is how long a copy may take."""

    order: Sequence[int]
    """The files' numbers, in the order in which they must be taken."""

    def __init__(
        self, state: State, plan: BufferPlan, buffer: Buffer, timeout: float
    ) -> None:
        self.state, self.plan, self._timeout = state, plan, timeout
        self.buffer: Buffer | None = buffer  # until it is released
        self.replicas = ReplicaSample([])
        self.stall = 0.0  # seconds that training lost after `save` had returned
        self._batches = batches_of(plan, state.sources)
        # The live side of the copies that are still to be made.
        self._views: dict[CopyBatch, list[Tensor]] = {}
        # For each file: whether its copies are made or enqueued, and those enqueued.
        self._filled = [Flag() for _ in plan.files]
        self._copying: list[list[cuda.Copying]] = [[] for _ in plan.files]
        self._call_ended = Flag()
        self._is_stopped = self._gpu_is_stuck = False
        self._call_is_copying = False
        self._error: BaseException | None = None
        self._filler: Task | None = None
        # What the deferred copies must turn out to hold.
        self._sample: changes.Sample | None = None
        self._checksums: dict[CopyBatch, Checksums] = {}
        self._versions, state.watched = changes.Versions(state.watched), []
        self._in_call = changes.Versions([])
        # It tells a rank that is short of memory that this one has all it needs.
        self._content = host_memory.Claim(0, is_wish=True)

    # The methods below run on the training thread.

    def start(self) -> None:
        """Note the state as it is, and make the first copies."""
        state, batches = self.state, self._batches
        gpus = {batch.device for batch in batches.all if batch.is_on_gpu}
        if self._is_long:  # Signal handlers will run in the middle of the copy.
            self._in_call = changes.Versions(_unfenced_weights(state))
        with torch.no_grad():
            self.replicas = ReplicaSample(state.replicas)
            cuda.await_offloads(state.sources)  # first, or it would await our copies
            for batch in batches.all:
                views = batch.views(state.sources, detached=self._is_late(batch))
                self._views[batch] = views
                if batch.is_deferred and (batch.is_on_gpu or not batches.sampler):
                    self._checksums[batch] = Checksums(batch.copies, views)
            if batches.sampler:
                sampled = [v for batch in batches.sampled for v in self._views[batch]]
                self._sample = batches.sampler.take(sampled)
        for device in gpus:
            pinning.pin(self._buffer, device)
        self._start()
        state.sources, state.replicas = [], []

    def copy_rest(self) -> None:  # noqa: B027
        """Make the copies that this thread makes while the first files are written."""

    def await_urgent(self) -> None:  # noqa: B027
        """Block until the background has copied all that no fence protects."""

    def seal(self) -> None:
        """Confirm that `save` has kept the state still until now. No commit without."""
        self._in_call.changed()
        self._call_ended.set()

    def give_up(self, error: CheckpointError | None = None) -> None:
        """Fail the save, since the state may change before all of it is copied."""
        self._stop(error)
        self._call_ended.set()

    def fence(self) -> None:
        """Wait for the deferred copies."""
        if not self._call_ended.is_set():
            self.give_up()
        if self.buffer is not None:
            if waiting := [flag for flag in self._filled if not flag.is_set()]:
                start = time.monotonic()
                for flag in waiting:  # The save has deadlines, and a failure sets all.
                    flag.wait()
                self.stall += time.monotonic() - start
            self._fence_gpus(self.order)
        self._versions.changed()

    # The methods below run in the background.

    def fill_ahead(self) -> None:
        """Begin the copies that need neither the training thread nor the writer."""

        def fill() -> None:
            with suppress(Exception), self._stopping_on_error():
                self._fill_ahead()

        self._filler = Task("asyncckpt-stage", fill)
        if not self._filler.start():
            self._filler = None
            fill()

    @abstractmethod
    def read(self, file: int, start: int, stop: int) -> Iterator[memoryview]:
        """Yield some of a file's tensor bytes in parts, each valid until the next.

        One thread may call it, and only before the first call of `file`.
        """

    @contextmanager
    def file(self, number: int) -> Iterator[memoryview]:
        """Lend a filled file. Several threads may take one each, once, in ``order``."""
        with self._stopping_on_error():
            data = self._await_file(number)
            if extents := self._differences(number, data):
                names = changes.names_at(self.plan, number, extents)
                raise _changed(self._versions.changed() or names)
            yield data
            self._reuse(number)

    def yield_to_call(self) -> None:  # noqa: B027
        """Wait, if work on another thread would slow the call's own copy."""

    def check(self) -> None:
        """After the last file, raise unless they all hold the state at the call."""
        self._await(self._call_ended)
        if names := self._versions.changed():
            raise _changed(names)
        if names := self._in_call.changed():
            raise UsageError(
                f"{format_truncated(names, 3)} changed while save was copying the "
                "state, so nothing was saved. No signal handler or other thread may "
                "change weights or moments during that call."
            )

    def release(self, *, in_use: bool = False) -> None:
        """Give the buffer back, unless an abandoned request may still read it."""
        if (buffer := self.buffer) is None:
            return
        self._stop()
        self._call_ended.wait(self._timeout)
        if self._filler:
            self._filler.join()
        self._content.withdraw()
        self._versions.changed()
        self._in_call.changed()
        self._views, self._error, self._sample = {}, None, None
        self.state.sources, self.state.replicas = [], []
        with suppress(Exception):  # After a CUDA error, every call raises it again.
            for number in () if self._gpu_is_stuck else self.order:
                self._await_gpus(number, _LAST_WAIT_SECONDS)
            while self._checksums and not self._gpu_is_stuck:
                self._checksums.popitem()[1].discard()
        self.buffer = None
        if self._gpu_is_stuck:  # The pool keeps the buffer mapped until it is not.
            return
        # The call may be in the middle of a copy, while a signal handler waits for us.
        if in_use or self._call_is_copying:
            buffer.free()  # its views keep the memory for as long as they last
        else:
            pool.give_back(buffer)

    @property
    @abstractmethod
    def _is_long(self) -> bool:
        """Whether the call's copies go on while the first files are written."""

    @abstractmethod
    def _is_late(self, batch: CopyBatch) -> bool:
        """Whether the program may run again before the batch is copied."""

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _fill_ahead(self) -> None: ...

    @abstractmethod
    def _await_file(self, number: int) -> memoryview: ...

    def _reuse(self, number: int) -> None:  # noqa: B027
        """The writer has finished with this file's memory."""

    @property
    def _buffer(self) -> Buffer:
        assert self.buffer is not None
        return self.buffer

    def _copy(self, batch: CopyBatch, targets: list[Tensor], *, beside: bool) -> None:
        """Make or enqueue a batch."""
        if self._is_stopped or (views := self._views.get(batch)) is None:
            return
        with torch.no_grad():
            if batch.is_on_gpu:
                copying = cuda.Copying(batch.device, targets, views, beside=beside)
                self._copying[batch.file].append(copying)
                pool.being_filled[copying] = self._buffer
                copying.start()
            else:
                torch._foreach_copy_(targets, views)
        self._views.pop(batch, None)

    def _stop(self, error: BaseException | None = None) -> None:
        """Copy nothing more, and end every wait for a file, which raises ``error``."""
        if not self._is_stopped:
            self._error, self._is_stopped = error, True
        for flag in self._filled:
            flag.set()

    def _await(self, flag: Flag) -> None:
        if not flag.wait(self._timeout):
            raise CheckpointError(
                f"The call of save had not copied the state after {self._timeout:g} s. "
                "Its thread is stuck, most likely behind a collective."
            )
        self._raise_if_stopped()

    def _raise_if_stopped(self) -> None:
        if self._is_stopped:
            raise self._error or CheckpointError("The call of save was interrupted.")

    def _await_gpus(self, number: int, timeout: float) -> None:
        pending = self._copying[number]
        while pending:
            try:
                seconds = pending[-1].wait(timeout)
            except Exception:
                self._gpu_is_stuck = True
                raise
            self.stall += seconds
            pool.being_filled.pop(pending.pop(), None)

    def _fence_gpus(self, files: Iterable[int]) -> None:
        """Make what training enqueues from now on wait for these files' copies."""
        pending = (copying for n in files for copying in self._copying[n][:])
        # A device has one side stream, so its last copy ends after the others.
        for copying in {each.device: each for each in pending if each.beside}.values():
            copying.fence()

    def _differences(self, number: int, data: memoryview) -> list[changes.Extent]:
        """Where a file's deferred copies differ from the state at the call."""
        staged, start = numpy.frombuffer(data, numpy.uint8), self.plan.files[number][1]
        found: list[changes.Extent] = []
        for batch in self._batches.of_file[number]:
            if checksums := self._checksums.get(batch):
                found += checksums.differences(staged, start)
            elif batch.is_deferred:
                assert self._batches.sampler
                assert self._sample
                found += self._batches.sampler.differences(self._sample, staged, start)
        return found

    @contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """Without this, other threads would wait for a file that is never filled."""
        try:
            yield
        except BaseException as error:
            self._stop(error)
            raise


def _unfenced_weights(state: State) -> list[tuple[str, Tensor]]:
    names = {
        piece.source: piece.tensor.name
        for piece in state.pieces
        if piece.tensor.kind in EXACT_KINDS and not piece.fenced
    }
    found = ((name, state.sources[source]) for source, name in names.items())
    return [each for each in found if not each[1].is_inference()]  # Those count none.


def _changed(names: list[str]) -> UsageError:
    return UsageError(
        f"{format_truncated(names, 3)} changed after save and before the optimizer's "
        "next step, which overlap=True forbids, so nothing was saved. Call wait() "
        "before such a change, or pass overlap=False."
    )
