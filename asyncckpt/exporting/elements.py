"""Streams the elements of an export's tensors, a window at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from torch import Tensor

from asyncckpt.exporting.convert import Converter, Later
from asyncckpt.exporting.plan import ExportedTensor
from asyncckpt.format.conversion import Weight
from asyncckpt.format.dtypes import ITEMSIZE, carrier, is_float, torch_dtype
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import Box, Region, whole
from asyncckpt.load import stream
from asyncckpt.load.sources.base import CheckpointSource


class Elements:
    def __init__(self, reader: CheckpointSource) -> None:
        self._reader, self._window_bytes = reader, stream.window_for(reader.manifest)
        self.overflowed: dict[str, None] = {}  # the tensors whose cast made infinities
        self._wanted: list[tuple[TensorInfo, Region]] = []  # for the current window
        self._read: dict[int, Tensor] = {}

    def of(self, entries: Sequence[ExportedTensor]) -> Iterator[Tensor]:
        """Yield flat parts in the entries' order, checked and cast."""
        grains = list(map(self._grain, entries))
        sizes = (
            (prod(entry.shape) // grain, grain * _itemsize(entry))
            for entry, grain in zip(entries, grains, strict=True)
        )
        for window in stream.windows(sizes, self._window_bytes):
            self._wanted = []
            parts = [
                part
                for at, start, stop in window
                for part in self._ask(
                    entries[at], start * grains[at], stop * grains[at]
                )
            ]
            self._read = dict(
                enumerate(stream.read_regions(self._reader, self._wanted))
            )
            for part in parts:
                tensor = part().contiguous()
                # A single element may keep any stride, and then has no view as bytes.
                yield tensor.as_strided((tensor.numel(),), (1,))

    def _grain(self, entry: ExportedTensor) -> int:
        """Windows end at multiples of this, or both would read a transposed slice."""
        if isinstance(entry.step, Weight):
            return 1
        slices = (prod(entry.shape[dim:]) for dim in range(len(entry.shape)))
        most = self._window_bytes // _itemsize(entry)
        return next((numel for numel in slices if 0 < numel <= most), 1)

    def _ask(self, entry: ExportedTensor, start: int, stop: int) -> list[Later]:
        region = whole(entry.shape).between(start, stop)
        if isinstance(entry.step, Weight):
            return [self._ask_region(entry, entry.step.name, region)]
        dtype = torch_dtype(carrier(entry.dtype))
        converter = Converter(partial(self._ask_box, entry), dtype)
        return [converter.box(entry.step, box) for box in region.boxes()]

    def _ask_box(self, entry: ExportedTensor, name: str, box: Box) -> Later:
        flat = self._ask_region(entry, name, Region(*box, 0, prod(box[1])))
        return lambda: flat().view(box[1])

    def _ask_region(self, entry: ExportedTensor, name: str, region: Region) -> Later:
        self._wanted.append((entry.sources[name], region))
        return partial(self._take, entry, len(self._wanted) - 1)

    def _take(self, entry: ExportedTensor, number: int) -> Tensor:
        part = self._read.pop(number)
        cast = part.to(torch_dtype(entry.dtype))
        if cast is not part and is_float(entry.dtype) and _overflows(part, cast):
            self.overflowed[entry.name] = None
        return cast.view(torch_dtype(carrier(entry.dtype)))


def _itemsize(entry: ExportedTensor) -> int:
    return max(ITEMSIZE[tensor.dtype] for tensor in entry.sources.values())


def _overflows(part: Tensor, cast: Tensor) -> bool:
    if all(end.isfinite() for end in cast.aminmax()):  # the usual case, in one pass
        return False
    return bool((cast.isinf() & part.isfinite()).any())
