"""Sorts a plan's copies into batches, and makes the views that they copy between."""

from __future__ import annotations

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from asyncckpt.format.dtypes import ITEMSIZE, torch_dtype
from asyncckpt.format.regions import strides_of
from asyncckpt.staging import changes
from asyncckpt.staging.buffers import Buffer
from asyncckpt.staging.plan import BufferCopy, BufferPlan

# A GPU copies less than this as quickly as it takes its checksum.
_LEAST_GPU_OVERLAP_BYTES = 64 << 10
_dense_strides = lru_cache(maxsize=4096)(strides_of)


class CopyBatch:
    """The copies into one file from one device that are made at one time."""

    def __init__(
        self,
        file: int,
        device: torch.device,
        is_deferred: bool,
        copies: list[BufferCopy],
    ) -> None:
        self.file, self.device, self.copies = file, device, copies
        self.is_deferred = is_deferred  # whether it may be made after `save` returns
        self.nbytes = sum(copy.nbytes for copy in copies)
        # The sources, if each is copied just as it is, and else none.
        needs_views = any(c.strides is not None or c.dtype == "uint8" for c in copies)
        self._whole_sources = [] if needs_views else [copy.source for copy in copies]

    @property
    def is_on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def views(self, sources: list[Tensor], *, detached: bool) -> list[Tensor]:
        """Return the live side of each copy."""
        if numbers := self._whole_sources:
            whole = map(sources.__getitem__, numbers)
            return [source.detach() for source in whole] if detached else list(whole)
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
                targets.append(
                    base.as_strided(copy.size, _dense_strides(copy.size), at)
                )
        return targets


class Traits(NamedTuple):
    """What decides a batch: each source's device, and those whose copy cannot wait."""

    devices: list[torch.device]
    unreadable: set[int]  # The bytes at its address are not its values.
    strided: set[int]


def traits_of(sources: list[Tensor]) -> Traits:
    return Traits(
        [source.device for source in sources],
        {
            number
            for number, source in enumerate(sources)
            if source.is_cpu
            and (not source.data_ptr() or source.is_conj() or source.is_neg())
        },
        {number for number, source in enumerate(sources) if not source.is_contiguous()},
    )


class CopyBatches:
    """A plan's batches, in the order of its files. It is reused with the plan."""

    def __init__(self, plan: BufferPlan, traits: Traits) -> None:
        self.traits = traits
        self.is_confirmed = False  # by a save, since it may be made ahead of one
        self.of_file: list[list[CopyBatch]] = []
        for file, copies in enumerate(plan.copies):
            found: dict[tuple[torch.device, bool], list[BufferCopy]] = defaultdict(list)
            for copy in copies:
                is_deferred = copy.fenced and _can_wait(plan, copy, traits)
                found[traits.devices[copy.source], is_deferred].append(copy)
            self.of_file.append([CopyBatch(file, *key, found[key]) for key in found])
        self.all = [batch for batches in self.of_file for batch in batches]
        on_host = [b for b in self.all if b.is_deferred and not b.is_on_gpu]
        self.sampled = [] if plan.slot_bytes else on_host  # The others get checksums.
        extents = [(c.to, c.to + c.nbytes) for b in self.sampled for c in b.copies]
        self.sampler = changes.Sampler(plan, extents) if extents else None
        self._targets = WeakKeyDictionary[Buffer, dict[CopyBatch, list[Tensor]]]()

    def targets(self, buffer: Buffer) -> dict[CopyBatch, list[Tensor]]:
        """Return each batch's host side, in a buffer that holds all the files."""
        if buffer not in self._targets:
            self._targets[buffer] = {b: b.targets(buffer) for b in self.all}
        return self._targets[buffer]


def batches_of(plan: BufferPlan, sources: list[Tensor]) -> CopyBatches:
    batches = plan.batches
    if not isinstance(batches, CopyBatches):
        batches = CopyBatches(plan, traits_of(sources))
    elif batches.sampler and not batches.is_confirmed:
        traits = traits_of(sources)
        batches = batches if traits == batches.traits else CopyBatches(plan, traits)
    batches.is_confirmed, plan.batches = True, batches
    return batches


def _can_wait(plan: BufferPlan, copy: BufferCopy, traits: Traits) -> bool:
    """Whether a copy can be put off, and then checked against the state at the call.

    In a window even a small one must, or its whole file would hold up the call.
    """
    is_windowed, kind = plan.slot_bytes is not None, traits.devices[copy.source].type
    if kind == "cuda":
        return is_windowed or copy.nbytes >= _LEAST_GPU_OVERLAP_BYTES
    # A sample reads the bytes at the source's address, which must be its values.
    if kind != "cpu" or copy.source in traits.unreadable:
        return False
    is_whole = copy.strides is None
    is_dense = copy.source not in traits.strided if is_whole else copy.strides == (1,)
    return is_dense and (is_windowed or copy.nbytes >= changes.LINE_BYTES)
