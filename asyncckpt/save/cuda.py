"""All that a save does with CUDA: pinning, the copies, and waiting for them."""

from __future__ import annotations

import os
import time
from contextlib import suppress

import torch
from torch import Tensor

from asyncckpt.errors import CheckpointError
from asyncckpt.log import logger, size_text
from asyncckpt.memory import Buffer

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_POLL_SECONDS = 0.002

_side_streams: dict[torch.device, torch.cuda.Stream] = {}


def pin(buffer: Buffer, device: torch.device) -> None:
    """Pin all of ``buffer`` as one range, since a copy must not span two.

    torch's pinned allocator would round the size up to a power of two.
    """
    if buffer.unpin:
        return
    runtime, address, pid = torch.cuda.cudart(), buffer.tensor.data_ptr(), os.getpid()
    # The current device is per thread. Left alone, all ranks make a context on GPU 0.
    with torch.cuda.device(device):
        error = runtime.cudaHostRegister(address, buffer.nbytes, _PORTABLE)
        if failed := bool(int(error)):
            _clear_error(device)
            logger.warning(
                "Cannot pin %s of host memory (%s), so saves will block while they "
                "copy. Check the limit on locked memory (ulimit -l).",
                size_text(buffer.nbytes),
                runtime.cudaGetErrorString(error),
            )

    def unpin() -> None:
        if not failed and os.getpid() == pid:
            with torch.cuda.device(device):
                if int(runtime.cudaHostUnregister(address)):
                    _clear_error(device)

    buffer.unpin = unpin


def await_offloads(sources: list[Tensor]) -> None:
    """A copy to pinned memory that training has enqueued may not have run yet."""
    if torch.cuda.is_initialized() and any(
        source.is_cpu and source.ndim and source.is_pinned() for source in sources
    ):
        torch.cuda.current_stream().synchronize()


class Copying:
    """Copies from one GPU, enqueued behind all that training has enqueued so far.

    They run on the training stream, or ``beside`` it on a stream of their own.
    """

    def __init__(
        self,
        device: torch.device,
        targets: list[Tensor],
        sources: list[Tensor],
        *,
        beside: bool,
    ) -> None:
        self._device, self._beside = device, beside
        self._sources = sources  # or the allocator could reuse them under the copy
        stream = torch.cuda.current_stream(device)
        if beside:
            if device not in _side_streams:
                _side_streams[device] = torch.cuda.Stream(device)
            _side_streams[device].wait_stream(stream)
            stream = _side_streams[device]
        self._start = torch.cuda.Event(enable_timing=True)
        self._end = torch.cuda.Event(enable_timing=True)
        with torch.cuda.stream(stream):
            self._start.record(stream)
            try:
                torch._foreach_copy_(targets, sources, non_blocking=True)
            except BaseException:
                stream.synchronize()  # some copies may be on their way to the buffer
                raise
            self._end.record(stream)

    def fence(self) -> None:
        """Make what training enqueues from now on wait. The host goes on."""
        torch.cuda.current_stream(self._device).wait_event(self._end)

    def wait(self, timeout: float) -> float:
        """Block until the buffer is filled. Return how long training was held up."""
        deadline = time.monotonic() + timeout
        with torch.cuda.device(self._device):
            # `synchronize` has no deadline, and a collective may block the stream.
            while not self._end.query():
                if time.monotonic() > deadline:
                    raise CheckpointError(
                        f"The copy from {self._device} had not ended after {timeout:g} "
                        "s. The GPU is stuck, most likely in a collective."
                    )
                time.sleep(_POLL_SECONDS)
            self._sources = []
            return 0.0 if self._beside else self._start.elapsed_time(self._end) / 1000


def _clear_error(device: torch.device) -> None:
    """Else training's next kernel launch would raise it.

    torch does not expose ``cudaGetLastError``, but calls it after every launch.
    """
    with suppress(RuntimeError):
        torch.ones(1, device=device)
