"""The element types that a checkpoint can hold, under their names in torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from asyncckpt.errors import UnsupportedStateError

if TYPE_CHECKING:
    import torch

# Bytes per element, and the name that every safetensors knows. Where there is none, a
# shard's header lists the tensor's bytes.
_TYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "int8": (1, "I8"),
    "uint16": (2, "U16"),
    "int16": (2, "I16"),
    "uint32": (4, "U32"),
    "int32": (4, "I32"),
    "uint64": (8, "U64"),
    "int64": (8, "I64"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e4m3fnuz": (1, None),
    "float8_e5m2fnuz": (1, None),
    "float8_e8m0fnu": (1, None),
    "float4_e2m1fn_x2": (1, None),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float32": (4, "F32"),
    "float64": (8, "F64"),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
    **{f"{sign}int{bits}": (1, None) for sign in ("", "u") for bits in range(1, 8)},
}

ITEMSIZE = {name: size for name, (size, _) in _TYPES.items()}
SAFETENSORS_NAME = {name: code for name, (_, code) in _TYPES.items() if code}
# An export also uses the names that safetensors 0.8 reads.
EXPORT_NAME = SAFETENSORS_NAME | {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}
WIDEST = max(ITEMSIZE.values())


def torch_dtype(name: str) -> torch.dtype:
    """The torch type for a name in ``ITEMSIZE``."""
    import torch

    if not hasattr(torch, name):
        raise UnsupportedStateError(
            f"torch {torch.__version__} lacks the type {name}. Upgrade it to load this."
        )
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def carrier(name: str) -> str:
    """The type to copy as. torch has no copy kernel for the sub-byte types."""
    return "uint8" if ITEMSIZE[name] == 1 and name not in SAFETENSORS_NAME else name


def is_float(name: str) -> bool:
    """Whether values of this type can be cast to another such type."""
    return name in ("float16", "bfloat16", "float32", "float64")
