"""The floor: a copy to pinned memory and plain files, with no library in between."""

from __future__ import annotations

import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

_THREADS = 8


def host_buffer(nbytes: int) -> Tensor:
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(mapping, dtype=torch.uint8)


def pin(host: Tensor, device: str) -> None:
    if device == "cuda":
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(
            runtime.cudaHostRegister(host.data_ptr(), host.nbytes, 1)
        )


def timed(action: Callable[[], object], device: str) -> float:
    """Seconds until the training stream has done all that ``action`` gave it."""
    start = time.perf_counter()
    action()
    if device == "cuda":
        torch.cuda.current_stream().synchronize()
    return time.perf_counter() - start


class Bare:
    def __init__(self, tensors: list[Tensor], device: str) -> None:
        self._live = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
        sizes = [len(part) for part in self._live]
        self._host = host_buffer(sum(sizes)).zero_()
        pin(self._host, device)
        self._slots = list(self._host.split(sizes))

    def copy(self) -> None:
        torch._foreach_copy_(self._slots, self._live, non_blocking=True)

    def write(self, folder: Path) -> None:
        def write(number: int) -> None:
            with open(folder / str(number), "wb") as file:
                for slot in self._slots[number::_THREADS]:
                    file.write(slot.numpy())
                file.flush()
                os.fsync(file.fileno())

        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(write, range(_THREADS)))

    def load(self, folder: Path) -> None:
        """Each tensor goes to the device as soon as it has been read."""

        def read(number: int) -> None:
            pairs = zip(self._slots, self._live, strict=True)
            with open(folder / str(number), "rb") as file:
                for slot, live in list(pairs)[number::_THREADS]:
                    file.readinto(slot.numpy())
                    live.copy_(slot, non_blocking=True)

        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(read, range(_THREADS)))
