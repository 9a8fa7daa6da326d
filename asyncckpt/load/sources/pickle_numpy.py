"""Builds NumPy values of plain types from their pickled parts.

NumPy's own ``__setstate__`` methods trust their arguments, so none of them is called.
Each function returns None for what it does not know, which then stays a record.
"""

from __future__ import annotations

import re
from math import prod
from typing import Any

from asyncckpt.format.limits import MAX_DIMS
from asyncckpt.load.sources.pickle_limits import PickleBudget
from asyncckpt.load.sources.records import Record

_PLAIN = re.compile(r"b1|[iu][1248]|f[248]|c8|c16|[SU][1-9][0-9]{0,6}")


def _in_core(name: str) -> set[str]:
    return {f"numpy.core.{name}", f"numpy._core.{name}"}  # NumPy 1 and 2


_SCALAR, _FROM_BUFFER = _in_core("multiarray.scalar"), _in_core("numeric._frombuffer")
CALLED = _SCALAR | _FROM_BUFFER
BUILT = {"numpy.dtype", *_in_core("multiarray._reconstruct")}  # whole only with a state


def called(name: str, args: tuple[Any, ...], budget: PickleBudget) -> Any:
    match args:
        case (dtype, data) if name in _SCALAR:
            array = _array(data, dtype, (), "C", budget)
            return None if array is None else array[()]
        case (data, dtype, shape, str("C" | "F") as order) if name in _FROM_BUFFER:
            return _array(data, dtype, shape, order, budget)
        case (data, dtype, shape, str("K"), tuple(axes)) if name in _FROM_BUFFER:
            array = _array(data, dtype, shape, "C", budget)
            return None if array is None else array.transpose(axes)
    return None


def built(record: Record, budget: PickleBudget) -> Any:
    import numpy

    match record.name, record.args, record.state:
        case (
            "numpy.dtype",
            (str(code), _, _),
            (int(3), str("<" | ">" | "|") as order, None, None, None, _, _, _),
        ) if _PLAIN.fullmatch(code):
            return numpy.dtype(order + code)
        case (
            _,
            (Record(name="numpy.ndarray"), _, _),
            (int(1), shape, dtype, int(is_fortran), data),
        ):
            return _array(data, dtype, shape, "F" if is_fortran else "C", budget)
    return None


def _array(data: Any, dtype: Any, shape: Any, order: Any, budget: PickleBudget) -> Any:
    import numpy

    if not (
        isinstance(data, bytes | bytearray)
        and isinstance(dtype, numpy.dtype)
        and type(shape) is tuple
        and len(shape) <= MAX_DIMS
        and all(type(length) is int and length >= 0 for length in shape)
        and prod(shape) * dtype.itemsize == len(data)
    ):
        return None
    budget.copy(len(data))
    budget.containers += 1
    flat = numpy.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
    if dtype.kind == "U" and flat.view("u4").max(initial=0) > 0x10FFFF:
        return None
    return flat.reshape(shape, order=order)
