"""What a reader makes of another tool's files: state_dicts whose tensors stay there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.limits import MAX_DIMS, MAX_INT
from asyncckpt.format.regions import Region, Shape, flat_index, strides_of, whole
from asyncckpt.format.values import TensorRef
from asyncckpt.load.sources.files import Blob

if TYPE_CHECKING:
    from asyncckpt.load.sources.archives import Archive

# Begins `Contents.tool`, which a copy keeps. A load goes by it.
SAVE_STATE = "accelerate's save_state"


class Part(NamedTuple):
    """A ``region`` of a tensor. ``locate`` is called once ``archive`` has been opened.

    It returns the region's elements: either in the shape of the full box, or flat.
    """

    region: Region
    locate: Callable[[], WholeTensor]
    archive: Archive | None = None


@dataclass(frozen=True, slots=True)
class WholeTensor(TensorRef):
    """A tensor that lies in one blob. Two that are equal are tied."""

    dtype: str
    shape: Shape
    blob: Blob
    offset: int = 0  # in elements, like the strides
    strides: Shape | None = None  # None if it is row-major
    used_as: str | None = None

    def __post_init__(self) -> None:
        check_shape(self.dtype, self.shape, self.blob.file)
        strides = strides_of(self.shape) if self.strides is None else self.strides
        if len(strides) != len(self.shape) or min((self.offset, *strides)) < 0:
            raise DamagedCheckpointError(f"{self.blob.file} has a malformed tensor")
        end = self.offset + flat_index(tuple(n - 1 for n in self.shape), strides) + 1
        if 0 not in self.shape and end * ITEMSIZE[self.dtype] > self.blob.size:
            raise DamagedCheckpointError(
                f"{self.blob.file} has a tensor that is larger than its bytes"
            )

    def between(self, start: int, stop: int) -> WholeTensor:
        """Return a range of its elements, flat. It must be row-major."""
        if self.strides is not None or not 0 <= start <= stop <= prod(self.shape):
            raise DamagedCheckpointError(
                f"{self.blob.file} has a partition of the wrong size"
            )
        return WholeTensor(self.dtype, (stop - start,), self.blob, self.offset + start)

    def parts(self, wanted: Region) -> Iterator[Part]:
        yield Part(whole(self.shape), lambda: self)


@dataclass(frozen=True, slots=True, eq=False)
class CutTensor(TensorRef):
    """A tensor that lies in several places. One object under two names is tied.

    ``parts`` lists at least those that a region touches. They must not overlap.
    """

    dtype: str
    shape: Shape
    parts: Callable[[Region], Iterable[Part]]
    used_as: str | None = None  # for a master weight, the dtype that the model ran in

    def __post_init__(self) -> None:
        check_shape(self.dtype, self.shape, "it")


FileTensor = WholeTensor | CutTensor


@dataclass
class Contents:
    """Another tool's checkpoint. Reading it has read no tensor but for small ones.

    ``state`` is a tree of dicts, lists, Python values and file tensors, such as
    ``{"model": ..., "optimizer": ..., "scheduler": ...}``. An optimizer is as torch's
    ``state_dict`` or DCP's ``get_state_dict`` gives it: by position, by name or flat.
    """

    tool: str  # for people to read, such as "DeepSpeed 0.18.6, ZeRO-3"
    state: dict[str, Any]
    # The kind of each top-level entry, where the reader knows it: "model", "optimizer",
    # "scheduler", "scaler", "counters" or "object". Others are told by their form.
    kinds: dict[str, str] = field(default_factory=dict)
    step: int | None = None  # If None, `state` or the folder's name may tell.
    world_size: int = 1
    metadata: dict[str, Any] = field(default_factory=dict)
    # Given a saved rank, its generators as `rng.capture` would have returned them.
    rng: Callable[[int], dict[str, Any]] | None = None
    exports: dict[str, dict[str, Any]] = field(default_factory=dict)  # `Description`s
    notes: list[str] = field(default_factory=list)  # what a load should tell the user
    # By kind, why such an object was saved but is not in `state`. A load refuses it.
    unreadable: dict[str, str] = field(default_factory=dict)


def check_shape(dtype: str, shape: Shape, where: str) -> None:
    if not (
        dtype in ITEMSIZE
        and len(shape) <= MAX_DIMS
        and all(type(length) is int and 0 <= length <= MAX_INT for length in shape)
        and prod(length or 1 for length in shape) <= MAX_INT >> 4
    ):
        raise DamagedCheckpointError(
            f"{where} has a tensor of an invalid shape or type"
        )
