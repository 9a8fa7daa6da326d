"""Turns torch's calls that would rebuild a tensor into the place where it lies."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.limits import MAX_DIMS, MAX_INT
from asyncckpt.load.sources.contents import WholeTensor
from asyncckpt.load.sources.files import Blob
from asyncckpt.load.sources.records import Record

# Given a storage's key and its length in bytes, says where it lies.
FindStorage = Callable[[str, int], Blob]

_DTYPE_OF_STORAGE = {
    "torch.BoolStorage": "bool",
    "torch.ByteStorage": "uint8",
    "torch.CharStorage": "int8",
    "torch.ShortStorage": "int16",
    "torch.IntStorage": "int32",
    "torch.LongStorage": "int64",
    "torch.HalfStorage": "float16",
    "torch.BFloat16Storage": "bfloat16",
    "torch.FloatStorage": "float32",
    "torch.DoubleStorage": "float64",
    "torch.ComplexFloatStorage": "complex64",
    "torch.ComplexDoubleStorage": "complex128",
    "torch.storage.UntypedStorage": "uint8",
    "torch.UntypedStorage": "uint8",
}
# No tensor is made of these. The old format needs their sizes to find the others.
_QUANTIZED_BYTES = {
    "torch.QInt8Storage": 1,
    "torch.QUInt8Storage": 1,
    "torch.QUInt4x2Storage": 1,
    "torch.QUInt2x4Storage": 1,
    "torch.QInt32Storage": 4,
}
_V1, _V2, _V3 = (f"torch._utils._rebuild_tensor{v}" for v in ("", "_v2", "_v3"))
_FROM_CPU = "torch._utils._rebuild_device_tensor_from_cpu_tensor"  # as XLA saves
_FROM_TYPE = {f"torch._tensor._rebuild_from_type{v}" for v in ("", "_v2")}
_PARAMETER = {f"torch._utils._rebuild_parameter{v}" for v in ("", "_with_state")}
_PLAIN_TYPES = {"torch.Tensor", "torch.nn.parameter.Parameter"}
CALLED = {_V1, _V2, _V3, _FROM_CPU, *_FROM_TYPE, *_PARAMETER}


class Tensors:
    """Knows the storages of one pickle."""

    def __init__(self, find: FindStorage | None) -> None:
        self._find = find
        self._storages: dict[Record, tuple[str, Blob]] = {}

    def storage(self, persistent_id: Any) -> Record:
        record = Record("torch.storage.TypedStorage", (persistent_id,))
        match persistent_id:
            case (
                str("storage"),
                Record() as cls,
                str(key),
                str(device),
                int(length),
            ) | (
                str("storage"),
                Record() as cls,
                str(key),
                str(device),
                int(length),
                None,
            ) if self._find and 0 <= length <= MAX_INT:
                name = cls.name.replace("torch.cuda.", "torch.")
                if dtype := _DTYPE_OF_STORAGE.get(name):
                    blob = self._find(key, length * ITEMSIZE[dtype])
                    if device != "meta":
                        self._storages[record] = dtype, blob
                elif name in _QUANTIZED_BYTES:
                    self._find(key, length * _QUANTIZED_BYTES[name])
                return record
        return Record("persistent_id", (persistent_id,))

    def called(self, name: str, args: tuple[Any, ...]) -> WholeTensor | None:
        """Return None unless the bytes of one storage are all there is to its value."""
        if name in _FROM_TYPE:
            match args:
                case (Record() as rebuild, Record() as cls, tuple() as inner, _):
                    if cls.name in _PLAIN_TYPES and rebuild.name not in _FROM_TYPE:
                        return self.called(rebuild.name, inner)
            return None
        # An argument after those below holds the bits that conjugate or negate.
        match args:
            case (storage, offset, shape, strides, _, _) if name == _V2:
                return self._view(storage, None, offset, shape, strides)
            case (storage, offset, shape, strides, _, _, Record() as of) if name == _V3:
                return self._view(storage, of.name, offset, shape, strides)
            case (storage, offset, shape, strides) if name == _V1:
                return self._view(storage, None, offset, shape, strides)
            case (WholeTensor() as data, *_) if name in _PARAMETER:
                return data
            case (WholeTensor() as data, Record() as of, _, _) if name == _FROM_CPU:
                return data if of.name == f"torch.{data.dtype}" else None
        return None

    def _view(
        self, storage: Any, seen_as: str | None, offset: Any, shape: Any, strides: Any
    ) -> WholeTensor | None:
        if type(storage) is not Record or storage not in self._storages:
            return None
        dtype, blob = self._storages[storage]
        if seen_as is not None:
            module, _, dtype = seen_as.partition(".")
            if module != "torch" or dtype not in ITEMSIZE:
                return None
        if not (type(shape) is type(strides) is tuple and len(shape) == len(strides)):
            raise ValueError("a tensor has a shape and strides that do not match")
        if len(shape) > MAX_DIMS:
            return None
        for number in (offset, *shape, *strides):
            if type(number) is not int or not 0 <= number <= MAX_INT:
                raise ValueError("a tensor has an invalid shape, stride or offset")
        if 0 in shape:
            return WholeTensor(dtype, shape, blob)
        return WholeTensor(
            dtype, shape, blob, offset, _unless_row_major(shape, strides)
        )


def _unless_row_major(
    shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, ...] | None:
    """Return the strides in one form for all equal views: a length of 1 has any."""
    expected = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length != 1 and stride != expected:
            return tuple(s if n > 1 else 1 for n, s in zip(shape, strides, strict=True))
        expected *= length
    return None
