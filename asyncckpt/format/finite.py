"""Finds NaN and infinity in stored bytes, by their bit patterns."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

# The bytes of a real number, and the bits that are all set in NaN and in infinity.
_PATTERNS = {
    "float64": (8, 0x7FF << 52),
    "complex128": (8, 0x7FF << 52),
    "float32": (4, 0xFF << 23),
    "complex64": (4, 0xFF << 23),
    "bfloat16": (2, 0xFF << 7),
    "float16": (2, 0x1F << 10),
    "complex32": (2, 0x1F << 10),
    "float8_e5m2": (1, 0x7C),
    "float8_e4m3fn": (1, 0x7F),
    "float8_e8m0fnu": (1, 0xFF),
}
# These have no infinity, and their one NaN stands where -0 would.
_NAN_IS_MINUS_ZERO = ("float8_e4m3fnuz", "float8_e5m2fnuz")

Bytes = NDArray[np.uint8]


def can_be_non_finite(dtype: str) -> bool:
    return dtype in _PATTERNS or dtype in _NAN_IS_MINUS_ZERO


def all_finite(data: Bytes, dtype: str) -> bool:
    """Whether no value is NaN or infinite. It makes no temporary array."""
    if not data.size:
        return True
    if dtype in _NAN_IS_MINUS_ZERO:
        return bool(data.view(np.int8).min() != -0x80)
    size, bits = _PATTERNS[dtype]
    sign = 1 << (8 * size - 1)
    # Read as integers, such values are the largest of their sign.
    return (
        int(data.view(f"<i{size}").max()) < bits
        and int(data.view(f"<u{size}").max()) < sign | bits
    )


def count_non_finite(data: Bytes, dtype: str) -> int:
    """How many values are NaN or infinite. A complex one counts once."""
    if all_finite(data, dtype):
        return 0
    if dtype in _NAN_IS_MINUS_ZERO:
        return int(np.count_nonzero(data == 0x80))
    size, bits = _PATTERNS[dtype]
    found = data.view(f"<u{size}") & bits == bits
    if dtype.startswith("complex"):
        found = found[::2] | found[1::2]
    return int(np.count_nonzero(found))
