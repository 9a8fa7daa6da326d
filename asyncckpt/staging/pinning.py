"""Pins host buffers for CUDA, and cuts copies so that they suit the pinned ranges."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache

import torch
from torch import Tensor

from asyncckpt.log import logger, size_text
from asyncckpt.staging.buffers import Buffer

# A range ends at each multiple of this address. Other threads' CUDA calls wait while
# one is registered, and ROCm advises against ranges of several GiB.
RANGE_BYTES = 128 << 20
# The most GPU memory that the copy of a tensor that is not contiguous may take.
TEMPORARY_BYTES = 32 << 20

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device
_RELAXED = 2  # cudaStreamCaptureModeRelaxed

# Keeps each registered range mapped. If one were unmapped, CUDA would go on using its
# old pages for whatever came to lie at that address.
_registered: dict[int, Tensor] = {}


class Pins:
    """The ranges of one buffer that are registered with CUDA.

    torch's pinned allocator would round the buffer's size up to a power of two.
    """

    def __init__(self, buffer: Buffer, device: torch.device) -> None:
        self._memory, self._device, self._pid = buffer.tensor, device, os.getpid()
        self._addresses: set[int] = set()
        self._refused = False

    def add(self, start: int, stop: int) -> None:
        """Pin each range that holds any of these bytes of the buffer."""
        if start >= stop:
            return
        base, size = self._memory.data_ptr(), self._memory.nbytes
        first = (base + start) // RANGE_BYTES * RANGE_BYTES
        for at in range(first, base + min(stop, size), RANGE_BYTES):
            address = max(at, base)
            if not (self._refused or address in self._addresses):
                self._register(address, min(at + RANGE_BYTES, base + size) - address)

    def remove_all(self) -> None:
        if os.getpid() != self._pid:  # a forked child cannot call CUDA
            return
        with outside_capture(self._device):
            for address in list(self._addresses):
                if int(torch.cuda.cudart().cudaHostUnregister(address)):
                    _clear_error(self._device)
                self._addresses.discard(address)
                _registered.pop(address, None)

    def _register(self, address: int, nbytes: int) -> None:
        runtime = torch.cuda.cudart()
        # Noted first, so that an interrupt cannot leave a range that nobody unpins.
        self._addresses.add(address)
        _registered[address] = self._memory
        with outside_capture(self._device):
            error = runtime.cudaHostRegister(address, nbytes, _PORTABLE)
            if not int(error):
                return
            _clear_error(self._device)
        self._refused = True
        del _registered[address]
        self._addresses.discard(address)
        logger.warning(
            "Cannot pin %s of host memory (%s), so saves will block while they copy. "
            "Check the limit on locked memory (ulimit -l).",
            size_text(self._memory.nbytes),
            runtime.cudaGetErrorString(error),
        )


def pin(
    buffer: Buffer, device: torch.device, start: int = 0, stop: int | None = None
) -> None:
    """Pin ``buffer``, or these bytes of it, until it is freed or collected."""
    if buffer.pins is None:
        pins = Pins(buffer, device)
        buffer.unpin = finalizer = weakref.finalize(buffer, pins.remove_all)
        finalizer.atexit = False
        buffer.pins = pins
    buffer.pins.add(start, buffer.nbytes if stop is None else stop)


def split(host: Tensor, gpu: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Cut a copy between two tensors of one shape into parts, as ``(host, gpu)``.

    CUDA refuses a copy that spans two registered ranges. And torch copies a tensor
    that is not contiguous through a contiguous one of the same size on the GPU.
    """
    room = RANGE_BYTES - host.data_ptr() % RANGE_BYTES
    if host.is_contiguous() and gpu.is_contiguous():
        if host.nbytes <= room:
            yield host, gpu
            return
        host, gpu = host.view(-1), gpu.view(-1)
        dim, cut = 0, room // host.itemsize
    else:
        steps = host.stride()
        last = sum((n - 1) * step for n, step in zip(host.shape, steps, strict=True))
        if last * host.itemsize < room and host.nbytes <= TEMPORARY_BYTES:
            yield host, gpu
            return
        # Halving the outermost dimension leaves contiguous host memory contiguous.
        dim = max(range(host.ndim), key=lambda d: (host.shape[d] > 1, steps[d]))
        cut = host.shape[dim] // 2
    for at, length in ((0, cut), (cut, host.shape[dim] - cut)):
        yield from split(host.narrow(dim, at, length), gpu.narrow(dim, at, length))


def dense(tensor: Tensor) -> Tensor:
    """The tensor itself, or a temporary whose bytes are its values in order."""
    return tensor.contiguous().resolve_conj().resolve_neg()


def in_background(device: torch.device) -> AbstractContextManager[None]:
    """Let a thread of ours work with tensors on ``device``, of whatever type."""
    return outside_capture(device) if device.type == "cuda" else nullcontext()


@contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Make CUDA calls on ``device`` that leave another thread's graph capture intact.

    ``torch.cuda.graph`` captures in global mode. Pinning or querying an event on any
    thread then breaks the capture, unless that thread is in relaxed mode.
    """
    # The current device is per thread. Left alone, all ranks make a context on GPU 0.
    with torch.cuda.device(device):
        exchange, mode = capture_mode_exchange(), ctypes.c_int(_RELAXED)
        exchange(ctypes.pointer(mode))
        try:
            yield
        finally:
            exchange(ctypes.pointer(mode))


@cache
def capture_mode_exchange() -> Callable[[object], object]:
    """``cudaThreadExchangeStreamCaptureMode`` from the runtime that torch uses."""
    # torch has no binding for it. A look-up in a library also searches what it links.
    library = ctypes.CDLL(torch._C.__file__)
    name = f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode"
    if hasattr(library, name):
        return library[name]
    logger.warning(
        "This build of torch does not export %s. If you capture CUDA graphs, pass "
        'capture_error_mode="thread_local", or a checkpoint may break the capture.',
        name,
    )
    return lambda mode: None


def _clear_error(device: torch.device) -> None:
    """Clear CUDA's last error, which this thread's next kernel launch would raise.

    torch does not expose ``cudaGetLastError``, but calls it after every launch.
    """
    with suppress(RuntimeError):
        torch.ones(1, device=device)
