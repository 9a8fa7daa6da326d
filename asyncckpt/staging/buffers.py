"""Page-aligned host memory, and the pool that owns all of it.

It imports torch only on demand, since listing and verifying checkpoints need none.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Protocol

from asyncckpt.errors import HostMemoryError
from asyncckpt.interrupts import Mutex
from asyncckpt.log import size_text
from asyncckpt.staging import host_memory
from asyncckpt.threads import Flag, Task

if TYPE_CHECKING:
    import torch

_HUGE_PAGE = 2 << 20
_TOUCH_BYTES = 64 << 20


class Buffer:
    """One anonymous mapping. It is unmapped when the last view of it goes."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes = max(-(-nbytes // mmap.PAGESIZE), 1) * mmap.PAGESIZE
        slack = _HUGE_PAGE if nbytes >= _HUGE_PAGE else 0  # never touched, so free
        try:
            mapping = mmap.mmap(-1, nbytes + slack, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise HostMemoryError(
                f"Cannot map {size_text(nbytes)} of host memory for a checkpoint "
                f"({error}). Raise the job's memory limit."
            ) from None
        # Huge pages make the copy and direct I/O faster. In a forked DataLoader worker
        # the buffer would be copied page by page as soon as the next save wrote to it.
        for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
            with suppress(AttributeError, OSError):
                mapping.madvise(getattr(mmap, advice))
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        start = -address % _HUGE_PAGE if slack else 0
        self.bytes = memoryview(mapping)[start : start + nbytes]
        # Both are set by `pinning.pin`.
        self.pins: Any = None
        self.unpin: Callable[[], object] | None = None
        self.plan: object = None  # of the save whose files and headers it holds
        # If it is smaller than a save asked for: what had set the limit.
        self.cut_by: str | None = None
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    @cached_property
    def tensor(self) -> torch.Tensor:
        import torch

        with torch.inference_mode(False):
            return torch.frombuffer(self.bytes, dtype=torch.uint8)

    def typed(self, dtype: torch.dtype) -> torch.Tensor:
        import torch

        if dtype not in self._typed:
            with torch.inference_mode(False):
                self._typed[dtype] = self.tensor.view(dtype)
        return self._typed[dtype]

    def free(self) -> None:
        if self.unpin:
            self.unpin()
        self.pins = self.unpin = self.plan = None


class DeviceCopy(Protocol):
    def is_over(self) -> bool: ...


class BufferPool:
    """Makes every host buffer of the process, and keeps the idle ones for reuse.

    Several are idle only if saves to several paths were in flight at once.
    """

    def __init__(self) -> None:
        self._lock = Mutex()
        self._idle: list[Buffer] = []
        self._mappings: weakref.WeakSet[Any] = weakref.WeakSet()
        self._inherited: list[object] = []
        self._warming: tuple[int, Task, Flag] | None = None  # size, thread, "stop"
        self._last_saved: Callable[[], Buffer | None] = lambda: None
        # A buffer stays mapped while a GPU may write to it, even after a failed save.
        self.being_filled: dict[DeviceCopy, Buffer] = {}

    @property
    def idle_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._idle[:])

    def allocate(self, nbytes: int, claim: host_memory.Claim | None = None) -> Buffer:
        """Return a new buffer. Unless it is given back, it goes with its last view."""
        buffer = Buffer(nbytes)
        self._mappings.add(buffer.bytes.obj)
        (claim or host_memory.Claim(nbytes)).keep_with(buffer)
        return buffer

    def take(self, nbytes: int, *, or_what_fitted: bool = False) -> Buffer | None:
        """Return the smallest idle buffer that will do. If none does, free them all."""
        with self._lock:
            for buffer in sorted(
                self._idle, key=lambda b: (b.nbytes < nbytes, b.nbytes)
            ):
                if buffer.nbytes >= nbytes or (or_what_fitted and buffer.cut_by):
                    self._idle.remove(buffer)
                    return buffer
        self.clear()
        return None

    def acquire(self, nbytes: int, ranks: int | None = None) -> Buffer:
        """Return a buffer for a save by ``ranks`` ranks: ``nbytes``, or what fits.

        A smaller one is kept even if more is free later. That may be a passing low in
        the job's use of memory.
        """
        for copy in list(self.being_filled):
            if copy.is_over():
                self.being_filled.pop(copy, None)
        self.stop_warming()
        buffer = self.take(nbytes, or_what_fitted=True)
        if buffer is None:
            # State grows a little, as with a list of losses. Untouched pages are free.
            nbytes += nbytes // 500 + (64 << 10)
            claim, cut_by = host_memory.claim_memory(nbytes, ranks)
            buffer = self.allocate(claim.nbytes, claim)
            buffer.cut_by = cut_by
        self._last_saved = weakref.ref(buffer)
        return buffer

    def give_back(self, buffer: Buffer) -> None:
        """Keep ``buffer`` for reuse. Nothing may read or write it any more."""
        with self._lock:
            self._idle.append(buffer)

    def clear(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for buffer in idle:
            buffer.free()

    def warm(
        self,
        nbytes: int,
        device: torch.device,
        then: Callable[[Buffer], object] | None = None,
    ) -> None:
        """Fault in and pin a buffer in the background, ahead of the first save.

        Both cost many times what the copy does. The job has yet to reach its full
        size, so this takes at most half of what is spare. ``then`` runs on that thread
        afterwards, unless it is stopped first.
        """
        if (
            self._warming
            and self._warming[0] >= nbytes
            and not self._warming[1].is_over
        ):
            return
        # A save knows the size better than an estimate, and its buffer may be in use.
        if (used := self._last_saved()) and used.plan:
            return
        self.stop_warming()
        buffer = self.take(nbytes)
        if buffer and buffer.plan:  # touching it would wipe an earlier save's headers
            self.give_back(buffer)
        elif buffer or host_memory.has_memory(2 * nbytes):
            with suppress(HostMemoryError):
                buffer, stop = buffer or self.allocate(nbytes), Flag()
                task = Task(
                    "asyncckpt-warm", partial(self._touch, buffer, device, stop, then)
                )
                self._warming = buffer.nbytes, task, stop
                if not task.start():
                    self.stop_warming()

    def stop_warming(self) -> None:
        """Make the warming buffer idle. Its next user faults in the rest as quickly."""
        if self._warming:
            _, task, stop = self._warming
            stop.set()
            if not task.start():  # it must run, to give its buffer back
                task.run_here()
            task.join()

    def after_fork(self) -> None:
        # The child lacks these mappings. Their finalizers would unmap the addresses,
        # and with them whatever the child has put there since.
        self._inherited.extend((*self._mappings, self._idle))
        self._lock, self._idle = Mutex(), []

    def _touch(
        self,
        buffer: Buffer,
        device: torch.device,
        stop: Flag,
        then: Callable[[Buffer], object] | None,
    ) -> None:
        import numpy

        from asyncckpt.staging import pinning

        try:
            pages = numpy.frombuffer(buffer.bytes, numpy.uint8)
            for at in range(0, buffer.nbytes, _TOUCH_BYTES):
                if stop.is_set():
                    return
                pages[at : at + _TOUCH_BYTES : mmap.PAGESIZE] = 0  # releases the GIL
                if device.type == "cuda":  # only ranges that are faulted in whole
                    pinning.pin(buffer, device, stop=at - pinning.RANGE_BYTES)
            if device.type == "cuda":
                pinning.pin(buffer, device)
            if then and not stop.is_set():
                then(buffer)
        finally:
            self.give_back(buffer)


pool = BufferPool()
os.register_at_fork(after_in_child=pool.after_fork)
