"""Streams the elements of an export's tensors, a window at a time.

Only a cast or a conversion imports torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import tee
from math import prod
from typing import TYPE_CHECKING, NamedTuple, Protocol

from asyncckpt.exporting.plan import ExportedTensor
from asyncckpt.format.conversion import Weight
from asyncckpt.format.dtypes import ITEMSIZE, carrier, is_float, torch_dtype
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import Box, Region, whole
from asyncckpt.load import windows
from asyncckpt.load.sources.base import CheckpointSource

if TYPE_CHECKING:
    from torch import Tensor

    from asyncckpt.exporting.convert import Later

Asked = tuple[str, Region]  # a weight's key in the model, and a region of it


class RegionData(NamedTuple):
    """The elements of a region, row-major."""

    data: memoryview
    dtype: str


class WeightReader(Protocol):
    """Gives a model's weights: those of one checkpoint, or the mean of several."""

    window_bytes: int

    def itemsize(self, key: str) -> int:
        """Return how much of a window each element of this weight takes."""

    def read(self, asked: Iterable[Sequence[Asked]]) -> Iterator[list[RegionData]]:
        """Yield each window's parts, checked. They last until the next window's."""

    def warnings(self) -> list[str]:
        """Return what the user should know of all that was read."""


class SingleReader:
    def __init__(
        self, source: CheckpointSource, tensors: dict[str, TensorInfo]
    ) -> None:
        self._source, self._tensors = source, tensors
        self.window_bytes = windows.window_for(source)

    def itemsize(self, key: str) -> int:
        return ITEMSIZE[self._tensors[key].dtype]

    def read(self, asked: Iterable[Sequence[Asked]]) -> Iterator[list[RegionData]]:
        planned, ahead = tee(
            [(self._tensors[key], region) for key, region in each] for each in asked
        )
        reads = windows.read_ahead(self._source, ahead)
        for read, wanted in zip(reads, planned, strict=True):
            yield [
                RegionData(d, t.dtype) for d, (t, _) in zip(read, wanted, strict=True)
            ]

    def warnings(self) -> list[str]:
        return []


class Elements:
    def __init__(self, reader: WeightReader) -> None:
        self._reader, self._window_bytes = reader, reader.window_bytes
        self.overflowed: dict[str, None] = {}  # the tensors whose cast made infinities

    def of(self, entries: Sequence[ExportedTensor]) -> Iterator[memoryview]:
        """Yield the entries' bytes, checked and cast. A part lasts until the next."""
        planned, ahead = tee(self._windows(entries))
        reads = self._reader.read(each.wanted for each in ahead)
        for read, window in zip(reads, planned, strict=True):
            window.read = read
            for part in window.parts:
                yield part()
            window.read = []  # or its cycles would hold the memory until a collection

    def _windows(self, entries: Sequence[ExportedTensor]) -> Iterator[_Window]:
        grains = list(map(self._grain, entries))
        sizes = (
            (prod(entry.shape) // grain, grain * self._itemsize(entry))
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
        most = self._window_bytes // self._itemsize(entry)
        return next((numel for numel in slices if 0 < numel <= most), 1)

    def _itemsize(self, entry: ExportedTensor) -> int:
        return max(map(self._reader.itemsize, entry.sources))


class _Window:
    """Once what is ``wanted`` has been ``read``, the ``parts`` give their bytes."""

    def __init__(self, overflowed: dict[str, None]) -> None:
        self.wanted: list[Asked] = []
        self.read: list[RegionData] = []
        self.parts: list[Callable[[], memoryview]] = []
        self._overflowed = overflowed

    def ask(self, entry: ExportedTensor, start: int, stop: int) -> None:
        region, step = whole(entry.shape).between(start, stop), entry.step
        if isinstance(step, Weight):
            self.parts.append(partial(self._bytes, entry, len(self.wanted)))
            self.wanted.append((step.name, region))
            return
        from asyncckpt.exporting.convert import Converter

        dtype = torch_dtype(carrier(entry.dtype))
        converter = Converter(partial(self._ask_box, entry), dtype)
        made = [converter.box(step, box) for box in region.boxes()]
        self.parts += [partial(_bytes_of, part) for part in made]

    def _ask_box(self, entry: ExportedTensor, name: str, box: Box) -> Later:
        number = len(self.wanted)
        self.wanted.append((name, Region(*box, 0, prod(box[1]))))
        return lambda: self._take(entry, number).view(box[1])

    def _bytes(self, entry: ExportedTensor, number: int) -> memoryview:
        if self.read[number].dtype == entry.dtype:
            return self.read[number].data
        return _bytes_of(partial(self._take, entry, number))

    def _take(self, entry: ExportedTensor, number: int) -> Tensor:
        part = windows.as_tensor(*self.read[number])
        cast = part.to(torch_dtype(entry.dtype))
        if cast is not part and is_float(entry.dtype) and _overflows(part, cast):
            self._overflowed[entry.name] = None
        return cast.view(torch_dtype(carrier(entry.dtype)))


def _bytes_of(part: Later) -> memoryview:
    tensor = part().contiguous()
    # A single element may keep any stride, and then has no view as bytes.
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch_dtype("uint8")).numpy().data


def _overflows(part: Tensor, cast: Tensor) -> bool:
    if all(end.isfinite() for end in cast.aminmax()):  # the usual case, in one pass
        return False
    return bool((cast.isinf() & part.isfinite()).any())
