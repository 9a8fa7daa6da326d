"""A save's copies from a GPU, and waiting for them."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch
from torch import Tensor

from asyncckpt.errors import CheckpointError
from asyncckpt.interrupts import always
from asyncckpt.staging import pinning

_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.00005, 0.002

_side_streams: dict[torch.device, torch.cuda.Stream] = {}


def await_offloads(sources: list[Tensor]) -> None:
    """Wait for any copy into pinned memory that training has enqueued."""
    if torch.cuda.is_initialized() and any(
        source.is_cpu and source.ndim and source.is_pinned() for source in sources
    ):
        torch.cuda.current_stream().synchronize()


def follow_training(device: torch.device) -> None:
    """Put later copies beside training behind all that it has enqueued so far."""
    if device not in _side_streams:
        _side_streams[device] = torch.cuda.Stream(device)
    _side_streams[device].wait_stream(torch.cuda.current_stream(device))


def await_event(event: Any, device: torch.device, timeout: float) -> None:
    """Poll, as `synchronize` has no deadline and a collective may block the stream."""
    start = time.monotonic()
    while not event.query():
        if (waited := time.monotonic() - start) > timeout:
            raise CheckpointError(
                f"The copy from {device} had not ended after {timeout:g} s. The GPU "
                "is stuck, most likely in a collective."
            )
        time.sleep(min(max(waited / 4, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))


class Copying:
    """Copies from one GPU.

    They run on the training stream, or ``beside`` it after `follow_training`.
    """

    def __init__(
        self,
        device: torch.device,
        targets: list[Tensor],
        sources: list[Tensor],
        *,
        beside: bool,
    ) -> None:
        self.device, self.beside = device, beside
        self._targets: list[Tensor] = []
        self._sources: list[Tensor] = []  # kept, or the allocator could reuse them
        for pair in zip(targets, sources, strict=True):
            for target, source in pinning.split(*pair):
                self._targets.append(target)
                self._sources.append(source)
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        self._is_timed = False

    def start(self) -> None:
        """Enqueue the copies. Even if this raises, ``wait`` waits for those begun."""
        current = torch.cuda.current_stream(self.device)
        stream = _side_streams[self.device] if self.beside else current
        # Setting a stream also makes its device the current one.
        with (
            always(partial(torch.cuda.set_stream, torch.cuda.current_stream())),
            always(partial(torch.cuda.set_stream, current)),
            always(partial(self._end.record, stream)),
        ):
            torch.cuda.set_stream(stream)
            self._start.record(stream)
            self._is_timed = not self.beside
            self._copy()

    def is_over(self) -> bool:
        with pinning.outside_capture(self.device):
            return bool(self._end.query())

    def fence(self) -> None:
        """Make what training enqueues from now on wait. The host goes on."""
        # A step that a CUDA graph is capturing does not run, and may not wait for an
        # outside event.
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(self.device).wait_event(self._end)

    def wait(self, timeout: float) -> float:
        """Block until the buffer is filled. Return how long training was held up."""
        with pinning.outside_capture(self.device):
            await_event(self._end, self.device, timeout)
            self._sources = []
            return self._start.elapsed_time(self._end) / 1000 if self._is_timed else 0.0

    def _copy(self) -> None:
        # torch would conjugate or negate such a view on the host, before it arrives.
        if any(source.is_conj() or source.is_neg() for source in self._sources):
            for target, source in zip(self._targets, self._sources, strict=True):
                target.copy_(pinning.dense(source), non_blocking=True)
        else:
            torch._foreach_copy_(self._targets, self._sources, non_blocking=True)
