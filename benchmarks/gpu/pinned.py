"""Counts the host memory that this process registers with CUDA."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock


class Pinned:
    """``peak`` is the most bytes that were registered at one time."""

    def __init__(self) -> None:
        self.peak = 0
        self._ranges: dict[int, int] = {}

    @contextmanager
    def watching(self, runtime: Any) -> Iterator[None]:
        """``runtime`` is ``torch.cuda.cudart()``."""
        register, unregister = runtime.cudaHostRegister, runtime.cudaHostUnregister

        def add(address: int, nbytes: int, flags: int) -> Any:
            if not int(error := register(address, nbytes, flags)):
                self._ranges[address] = nbytes
                self.peak = max(self.peak, sum(self._ranges.copy().values()))
            return error

        def remove(address: int) -> Any:
            self._ranges.pop(address, None)
            return unregister(address)

        with mock.patch.multiple(
            runtime, cudaHostRegister=add, cudaHostUnregister=remove
        ):
            yield
