"""Sorts a plan's copies into batches, and makes the views that they copy between."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from asyncckpt.format.dtypes import ITEMSIZE, torch_dtype
from asyncckpt.format.regions import strides_of
from asyncckpt.staging import changes
from asyncckpt.staging.buffers import Buffer
from asyncckpt.staging.plan import BufferCopy, BufferPlan

# A GPU copies less than this as quickly as it takes its checksum.
_LEAST_GPU_OVERLAP_BYTES = 64 << 10


@dataclass(eq=False)
class Batch:
    """The copies into one file from one device that are made at one time."""

    file: int
    device: torch.device
    is_deferred: bool  # whether it may be made after `save` has returned
    copies: list[BufferCopy] = field(default_factory=list)

    @cached_property
    def nbytes(self) -> int:
        return sum(copy.nbytes for copy in self.copies)

    @property
    def is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def views(self, sources: list[Tensor], *, detached: bool) -> list[Tensor]:
        """Return the live side of each copy."""
        views = []
        for copy in self.copies:
            view = sources[copy.source]
            if copy.dtype == "uint8":
                view = view.view(torch.uint8)
            if copy.strides is not None:
                view = view.as_strided(
                    copy.size, copy.strides, view.storage_offset() + copy.start
                )
            elif detached:  # a later `.data =` must not redirect the copy
                view = view.detach()
            views.append(view)
        return views

    def targets(self, buffer: Buffer, shift: int = 0) -> list[Tensor]:
        """Return the host side, which lies ``shift`` bytes from where the plan says."""
        typed = {
            n: buffer.typed(torch_dtype(n)) for n in {c.dtype for c in self.copies}
        }
        targets = []
        with torch.inference_mode(False):
            for copy in self.copies:
                base = typed[copy.dtype]
                at = base.storage_offset() + (copy.to + shift) // ITEMSIZE[copy.dtype]
                targets.append(base.as_strided(copy.size, strides_of(copy.size), at))
        return targets


class Batches:
    """A plan's batches, in the order of its files. It is reused with the plan."""

    def __init__(self, plan: BufferPlan, sources: list[Tensor]) -> None:
        self.of_file: list[list[Batch]] = []
        for file, copies in enumerate(plan.copies):
            found: dict[tuple[torch.device, bool], Batch] = {}
            for copy in copies:
                source = sources[copy.source]
                key = source.device, copy.fenced and _can_wait(plan, copy, source)
                if key not in found:
                    found[key] = Batch(file, *key)
                found[key].copies.append(copy)
            self.of_file.append(list(found.values()))
        self.all = [batch for batches in self.of_file for batch in batches]
        self.sampled = [b for b in self.all if b.is_deferred and not b.is_on_gpu]
        extents = [(c.to, c.to + c.nbytes) for b in self.sampled for c in b.copies]
        self.sampler = changes.Sampler(plan, extents) if extents else None


def batches_of(plan: BufferPlan, sources: list[Tensor]) -> Batches:
    if not isinstance(plan.batches, Batches):
        plan.batches = Batches(plan, sources)
    return plan.batches


def _can_wait(plan: BufferPlan, copy: BufferCopy, source: Tensor) -> bool:
    """Whether a copy can be put off, and then checked against the state at the call.

    In a window even a small one must, or its whole file would hold up the call.
    """
    is_windowed = plan.slot_bytes is not None
    if source.device.type == "cuda":
        return is_windowed or copy.nbytes >= _LEAST_GPU_OVERLAP_BYTES
    # A sample reads the bytes at the source's address, which must be its values.
    if not (source.is_cpu and source.data_ptr()) or source.is_conj() or source.is_neg():
        return False
    is_dense = source.is_contiguous() if copy.strides is None else copy.strides == (1,)
    return is_dense and (is_windowed or copy.nbytes >= changes.LINE_BYTES)
