"""Judges from the staged bytes whether a rank's trainable weights are finite.

Reading all of them would add up to half to a save's CPU time, so large ones are
sampled. A NaN in training spreads along whole rows and columns, which a sample meets.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from asyncckpt.format import hashes
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.finite import Bytes, all_finite, can_be_non_finite
from asyncckpt.save.plan import SavePlan
from asyncckpt.staging.stager import Stager

# Weights are read whole up to this size, or up to this share of what the rank saves.
_WHOLE_BYTES = 4 << 20
_WHOLE_SHARE = 1 / 16
# Otherwise one cache line is read for every so many that the rank saves.
_LINE_BYTES = 64
_LINES_APART = 83


@dataclass
class _Span:
    """Weights of one dtype that lie end to end in a file."""

    dtype: str
    bounds: list[int]  # weight n lies between bounds n and n + 1
    names: list[str] = field(default_factory=list)

    @cached_property
    def _end_elements(self) -> NDArray[np.int64]:
        at = (np.array(self.bounds) - self.bounds[0]) // ITEMSIZE[self.dtype]
        return np.concatenate([at[:-1], at[1:] - 1])

    def ends(self, buffer: Bytes) -> Bytes:
        """Each weight's first and last value, so that no small one goes unsampled."""
        values = buffer[self.bounds[0] : self.bounds[-1]]
        ends = values.view(f"V{ITEMSIZE[self.dtype]}").take(self._end_elements)
        return ends.view(np.uint8)

    def end_ranges(self) -> Iterator[tuple[int, int]]:
        """Where those values lie in the file."""
        size = ITEMSIZE[self.dtype]
        for element in self._end_elements.tolist():
            yield (at := self.bounds[0] + element * size), at + size

    def looks_finite(self, buffer: Bytes, stride: int) -> bool:
        data = buffer[self.bounds[0] : self.bounds[-1]]
        if stride == 1:
            return all_finite(data, self.dtype)
        # A view: copies would stay in the heap of each writing thread.
        lines = data[: data.size - data.size % _LINE_BYTES].reshape(-1, _LINE_BYTES)
        sample = lines[::stride], self.ends(buffer)
        return all(all_finite(part, self.dtype) for part in sample)

    def first_non_finite(self, buffer: Bytes) -> str:
        return next(
            name
            for name, start, stop in zip(
                self.names, self.bounds, self.bounds[1:], strict=False
            )
            if not all_finite(buffer[start:stop], self.dtype)
        )


class WeightCheck:
    """Where a plan puts the trainable weights. It is reused with the plan."""

    def __init__(self, plan: SavePlan) -> None:
        self.plan = plan
        self.frozen: list[str] = []
        self.stored_as_buffers: list[str] = []
        trainable = set()
        for piece, share in plan.shares.parts:
            tensor = piece.tensor
            if piece.is_weight:
                self.stored_as_buffers.append(tensor.name)
            is_weight = tensor.kind == "weight" or piece.is_weight
            if is_weight and can_be_non_finite(tensor.dtype):
                if not piece.frozen:
                    trainable.add(tensor.name)
                elif share.numel:
                    self.frozen.append(tensor.name)
        self._by_file = [_spans(plan, n, trainable) for n in range(len(plan.files))]
        spans = [span for of_file in self._by_file for span in of_file]
        nbytes = sum(span.bounds[-1] - span.bounds[0] for span in spans)
        self.has_weights = bool(spans)
        self._stride = 1
        if nbytes > max(_WHOLE_BYTES, plan.tensor_bytes * _WHOLE_SHARE):
            # Odd, so that it meets every column of rows whose length is a power of two.
            self._stride = _LINES_APART * nbytes // plan.tensor_bytes | 1

    def non_finite_in(self, file: int, contents: memoryview) -> str | None:
        """The name of a weight in this file of the plan that is not finite."""
        data = np.frombuffer(contents, np.uint8)
        for span in self._by_file[file]:
            if not span.looks_finite(data, self._stride):
                return span.first_non_finite(data)
        return None

    def ends_in(self, file: int, contents: memoryview) -> bytes:
        """Return this file's part of the weights' fingerprint."""
        data = np.frombuffer(contents, np.uint8)
        return b"".join(span.ends(data).tobytes() for span in self._by_file[file])

    def fingerprint_ahead(self, stager: Stager) -> str:
        """Return the fingerprint before any file is written, which is slow."""
        return hashes.digest_all(
            part
            for file, spans in enumerate(self._by_file)
            for span in spans
            for start, stop in span.end_ranges()
            for part in stager.read(file, start, stop)
        )


def fingerprint(ends: dict[int, bytes]) -> str:
    """A hash that tells these weights from those of a model trained anew."""
    return hashes.digest_all(ends[file] for file in sorted(ends))


def _spans(plan: SavePlan, file: int, trainable: set[str]) -> list[_Span]:
    shard, _ = plan.files[file]
    spans: list[_Span] = []
    for tensor, region, at in shard.parts:
        if tensor.name in trainable:
            start, dtype = at, tensor.dtype
            if not spans or (spans[-1].dtype, spans[-1].bounds[-1]) != (dtype, start):
                spans.append(_Span(dtype, [start]))
            spans[-1].bounds.append(start + region.numel * ITEMSIZE[dtype])
            spans[-1].names.append(tensor.name)
    return spans
