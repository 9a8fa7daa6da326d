"""Compares a sample of each replicated weight with rank 0's.

Ranks each store a part of such a weight. That is right only while their copies are
equal, and a forward pass that writes to a weight makes them differ.
"""

from __future__ import annotations

import zlib
from collections import defaultdict

import torch
from torch import Tensor

from asyncckpt.staging import cuda, pinning

_ELEMENTS = 128  # of each weight, at even steps


class ReplicaSample:
    """Takes the sample on the training thread, without waiting for a GPU."""

    def __init__(self, weights: list[tuple[str, Tensor]]) -> None:
        groups = defaultdict(list)
        for name, weight in weights:
            if (count := weight.numel()) and _is_dense(weight):
                step = count // _ELEMENTS | 1  # odd, so that it meets every column
                picked = weight.as_strided(((count - 1) // step + 1,), (step,))
                groups[weight.device, weight.dtype].append((name, picked))
        self._groups = [_Group(device, each) for (device, _), each in groups.items()]
        self.hashes: dict[str, int] = {}  # of each weight

    def complete(self, timeout: float) -> None:
        """Wait for the sample, and fill in ``hashes``."""
        while self._groups:
            self.hashes |= self._groups.pop().hashes(timeout)

    def differing(self, others: dict[str, int]) -> list[str]:
        return [n for n, own in self.hashes.items() if others.get(n, own) != own]


class _Group:
    def __init__(self, device: torch.device, picks: list[tuple[str, Tensor]]) -> None:
        self._sizes = {name: picked.nbytes for name, picked in picks}
        joined = torch.cat([picked for _, picked in picks]).view(torch.uint8)
        self._device, self._copied = device, None
        self._host = joined.to("cpu", non_blocking=device.type == "cuda")
        if device.type == "cuda":
            self._copied = torch.cuda.current_stream(device).record_event()

    def hashes(self, timeout: float) -> dict[str, int]:
        with pinning.in_background(self._device):
            if self._copied:
                cuda.await_event(self._copied, self._device, timeout)
            data = self._host.numpy().tobytes()
            # Free it in here, since torch calls CUDA to free pinned memory.
            del self._host
        found, at = {}, 0
        for name, size in self._sizes.items():
            found[name], at = zlib.crc32(data[at : at + size]), at + size
        return found


def _is_dense(weight: Tensor) -> bool:
    return type(weight) in (Tensor, torch.nn.Parameter) and (
        weight.is_contiguous() or weight.permute(weight.dim_order()).is_contiguous()
    )
