"""Sums every byte that a deferred copy will read, to check the staged file against."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncckpt.staging import changes, pinning
from asyncckpt.staging.plan import BufferCopy


class Checksums:
    """The sums for one batch. On a GPU they are enqueued on the training stream."""

    def __init__(self, copies: Sequence[BufferCopy], sources: Sequence[Tensor]) -> None:
        self._device = sources[0].device
        self._parts: list[changes.Words] = []
        sums = []
        for copy, source in zip(copies, sources, strict=True):
            at = copy.to
            for part in _bounded_parts(source):
                dense = pinning.dense(part)
                width = changes.word_bytes(dense)
                self._parts.append(changes.Words(at, dense.nbytes, width))
                sums.append(changes.checksums(dense, width))
                at += dense.nbytes
                del dense  # so that there is one temporary at a time
        self._sums: Tensor | None = torch.cat(sums).to("cpu", non_blocking=True)

    def differences(self, staged: NDArray[Any], start: int) -> list[changes.Extent]:
        """Once the copies have ended: where their file lacks these sums."""
        assert self._sums is not None
        sums = self._sums.numpy().copy()
        return changes.checksum_differences(sums, self._parts, staged, start)

    def discard(self) -> None:
        with pinning.in_background(self._device):  # CUDA frees the pinned memory.
            self._sums = None


def _bounded_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Cut a tensor, in the order of its values, so that no temporary is large."""
    if tensor.is_contiguous() or tensor.nbytes <= pinning.TEMPORARY_BYTES:
        yield tensor
        return
    dim = next(dim for dim, length in enumerate(tensor.shape) if length > 1)
    half = tensor.shape[dim] // 2
    yield from _bounded_parts(tensor.narrow(dim, 0, half))
    yield from _bounded_parts(tensor.narrow(dim, half, tensor.shape[dim] - half))
