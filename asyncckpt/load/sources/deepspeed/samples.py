"""Compares a few elements of weights with those of their masters."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from asyncckpt.format.dtypes import ITEMSIZE, is_float
from asyncckpt.format.regions import whole
from asyncckpt.load.sources.contents import FileTensor, WholeTensor
from asyncckpt.load.sources.files import read_blobs
from asyncckpt.storage import Storage

Values = NDArray[np.float32]
SAMPLE = 1024  # elements
DISAGREEMENT = "the master weights do not round to the model's"


def first_values(
    storage: Storage, tensors: Sequence[WholeTensor], count: int = SAMPLE
) -> list[Values]:
    """Read the elements that come first in the memory of each float tensor."""
    blobs = []
    for tensor in tensors:
        size = ITEMSIZE[tensor.dtype]
        at = min(tensor.offset * size, tensor.blob.size)
        length = min(count, prod(tensor.shape), (tensor.blob.size - at) // size)
        blobs.append(tensor.blob.part(at, length * size))
    found = zip(read_blobs(storage, blobs), tensors, strict=True)
    return [_decode(data, tensor.dtype) for data, tensor in found]


def first_part(tensor: FileTensor) -> WholeTensor:
    """Return a run of elements that starts with the first. It must have some."""
    return next(iter(tensor.parts(whole(tensor.shape).between(0, 1)))).locate()


def rounded(values: Values, dtype: str) -> bytes:
    """Return bytes that are equal just if the values are, once cast to ``dtype``."""
    values = np.where(np.isnan(values), np.float32("nan"), values)
    if dtype == "bfloat16":  # to the nearest, and to the even one in a tie
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()
    with np.errstate(over="ignore"):
        return values.astype(dtype).tobytes()


def agreements(
    storage: Storage, pairs: Sequence[tuple[WholeTensor, WholeTensor]]
) -> list[bool]:
    """For each weight and master, whether one starts as the other does, rounded."""
    pairs = [pair for pair in pairs if all(is_float(each.dtype) for each in pair)]
    values = iter(first_values(storage, [each for pair in pairs for each in pair]))
    found = []
    for (weight, _), low, high in zip(pairs, values, values, strict=True):
        low, high = low[: len(high)], high[: len(low)]
        found.append(rounded(low, weight.dtype) == rounded(high, weight.dtype))
    return found


def mostly_agree(
    storage: Storage, pairs: Sequence[tuple[WholeTensor, WholeTensor]]
) -> bool:
    """One weight may differ: a forward pass can change it, as under ``max_norm``."""
    found = agreements(storage, pairs)
    return 2 * sum(found) >= len(found)


def _decode(data: bytes, dtype: str) -> Values:
    if dtype == "bfloat16":
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    with np.errstate(all="ignore"):
        return np.frombuffer(data, dtype).astype(np.float32)
