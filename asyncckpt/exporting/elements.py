"""Streams the elements of an export's tensors, a window at a time.

Only a cast or a conversion imports torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import tee
from math import prod
from typing import TYPE_CHECKING

from asyncckpt.exporting.plan import ExportedTensor
from asyncckpt.format.conversion import Weight
from asyncckpt.format.dtypes import ITEMSIZE, carrier, is_float, torch_dtype
from asyncckpt.format.regions import Box, Region, whole
from asyncckpt.load import windows
from asyncckpt.load.sources.base import CheckpointSource

if TYPE_CHECKING:
    from torch import Tensor

    from asyncckpt.exporting.convert import Later


class Elements:
    def __init__(self, reader: CheckpointSource) -> None:
        self._reader, self._window_bytes = reader, windows.window_for(reader)
        self.overflowed: dict[str, None] = {}  # the tensors whose cast made infinities

    def of(self, entries: Sequence[ExportedTensor]) -> Iterator[memoryview]:
        """Yield the entries' bytes, checked and cast. A part lasts until the next."""
        planned, ahead = tee(self._windows(entries))
        reads = windows.read_ahead(self._reader, (each.wanted for each in ahead))
        for read, window in zip(reads, planned, strict=True):
            window.read = read
            for part in window.parts:
                yield part()

    def _windows(self, entries: Sequence[ExportedTensor]) -> Iterator[_Window]:
        grains = list(map(self._grain, entries))
        sizes = (
            (prod(entry.shape) // grain, grain * _itemsize(entry))
            for entry, grain in zip(entries, grains, strict=True)
        )
        for stretches in windows.cut(sizes, self._window_bytes):
            window = _Window(self.overflowed)
            for at, start, stop in stretches:
                window.ask(entries[at], start * grains[at], stop * grains[at])
            yield window

    def _grain(self, entry: ExportedTensor) -> int:
        """Windows end at multiples of this, or both would read a transposed slice."""
        if isinstance(entry.step, Weight):
            return 1
        slices = (prod(entry.shape[dim:]) for dim in range(len(entry.shape)))
        most = self._window_bytes // _itemsize(entry)
        return next((numel for numel in slices if 0 < numel <= most), 1)


class _Window:
    """Once what is ``wanted`` has been ``read``, the ``parts`` give their bytes."""

    def __init__(self, overflowed: dict[str, None]) -> None:
        self.wanted: list[windows.Wanted] = []
        self.read: list[memoryview] = []
        self.parts: list[Callable[[], memoryview]] = []
        self._overflowed = overflowed

    def ask(self, entry: ExportedTensor, start: int, stop: int) -> None:
        region, step = whole(entry.shape).between(start, stop), entry.step
        if not isinstance(step, Weight):
            from asyncckpt.exporting.convert import Converter

            dtype = torch_dtype(carrier(entry.dtype))
            converter = Converter(partial(self._ask_box, entry), dtype)
            made = [converter.box(step, box) for box in region.boxes()]
        elif entry.sources[step.name].dtype != entry.dtype:
            made = [self._ask_region(entry, step.name, region)]
        else:
            number = len(self.wanted)
            self.wanted.append((entry.sources[step.name], region))
            self.parts.append(lambda: self.read[number])
            return
        self.parts += [partial(_bytes_of, part) for part in made]

    def _ask_box(self, entry: ExportedTensor, name: str, box: Box) -> Later:
        flat = self._ask_region(entry, name, Region(*box, 0, prod(box[1])))
        return lambda: flat().view(box[1])

    def _ask_region(self, entry: ExportedTensor, name: str, region: Region) -> Later:
        self.wanted.append((entry.sources[name], region))
        return partial(self._take, entry, len(self.wanted) - 1)

    def _take(self, entry: ExportedTensor, number: int) -> Tensor:
        part = windows.as_tensor(self.read[number], self.wanted[number][0].dtype)
        cast = part.to(torch_dtype(entry.dtype))
        if cast is not part and is_float(entry.dtype) and _overflows(part, cast):
            self._overflowed[entry.name] = None
        return cast.view(torch_dtype(carrier(entry.dtype)))


def _bytes_of(part: Later) -> memoryview:
    tensor = part().contiguous()
    # A single element may keep any stride, and then has no view as bytes.
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch_dtype("uint8")).numpy().data


def _itemsize(entry: ExportedTensor) -> int:
    return max(ITEMSIZE[tensor.dtype] for tensor in entry.sources.values())


def _overflows(part: Tensor, cast: Tensor) -> bool:
    if all(end.isfinite() for end in cast.aminmax()):  # the usual case, in one pass
        return False
    return bool((cast.isinf() & part.isfinite()).any())
