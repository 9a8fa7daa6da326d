"""Takes apart the tensors that are not plain and dense, and builds them again.

A subclass that only wraps one plain tensor is that tensor. Any other, and a sparse
tensor, is a *composite* of plain ones, which cannot be cut anew.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from asyncckpt.format.regions import Shape

PLAIN_CLASSES = (Tensor, nn.Parameter)
# Its flattening waits for the GPU, and lists a scale that is only derived.
_FLOAT8_WEIGHT = "torchao.WeightWithDynamicFloat8CastTensor"
# A checkpoint never says what to import. Other classes come from a live tensor.
_KNOWN = {
    "torchao.OptimState8bit": "torchao.optim.subclass_8bit",
    "torchao.OptimState4bit": "torchao.optim.subclass_4bit",
    "torchao.OptimStateFp8": "torchao.optim.subclass_fp8",
}
_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices"), ("ccol_indices", "row_indices")
_COO = "torch.sparse_coo"
_COMPRESSED = {
    "torch.sparse_csr": _BY_ROWS,
    "torch.sparse_bsr": _BY_ROWS,
    "torch.sparse_csc": _BY_COLUMNS,
    "torch.sparse_bsc": _BY_COLUMNS,
}
SPARSE = (_COO, *_COMPRESSED)
_VARYING = re.compile(r" at 0x[0-9a-f]+|(?<=cuda):[0-9]+|, index=[0-9]+")


def is_subclass(tensor: Tensor) -> bool:
    """Whether it keeps its values in other tensors, and says which."""
    cls = type(tensor)
    return (
        cls not in PLAIN_CLASSES
        and cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
        and hasattr(cls, "__tensor_flatten__")
        and not (tensor.is_nested or hasattr(cls, "placements"))
    )


def is_composite(tensor: Tensor) -> bool:
    """Whether it is sparse or a subclass. To rule out wrappers, `unwrapped` it."""
    return is_subclass(tensor) or (
        tensor.layout is not torch.strided and str(tensor.layout) in SPARSE
    )


def unwrapped(tensor: Any) -> Tensor:
    """Return the plain tensor that ``tensor`` only wraps, or else ``tensor``."""
    result: Tensor = tensor
    if type(tensor) in PLAIN_CLASSES or not is_subclass(tensor):
        return result
    inner, *others = parts_of(tensor).values() or [tensor]
    if (
        others
        or inner is tensor
        or (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype)
    ):
        return result
    if kind_of(tensor) != _FLOAT8_WEIGHT and any(
        type(setting) in (int, float) for setting in tree_leaves(settings_of(tensor))
    ):
        return result  # Such a number may be a scale, which is part of its value.
    return result if is_composite(inner := unwrapped(inner)) else inner


def parts_of(tensor: Any) -> dict[str, Tensor]:
    """Return the tensors that a composite consists of, without copying them."""
    kind = kind_of(tensor)
    if kind == _FLOAT8_WEIGHT:
        return {"_tensor": tensor._tensor}
    if is_subclass(tensor):
        found = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
        return {key: part for key, part in found.items() if isinstance(part, Tensor)}
    tensor = tensor.detach()
    if kind == _COO:
        coalesced = torch.tensor(tensor.is_coalesced(), device="cpu")
        return {
            "values": tensor._values(),
            "indices": tensor._indices(),
            "coalesced": coalesced,
        }
    return {key: getattr(tensor, key)() for key in ("values", *_COMPRESSED[kind])}


def leaves_of(tensor: Tensor) -> dict[str, Tensor]:
    """Return the plain tensors in it by their paths, which are empty for itself."""
    if not is_composite(tensor):
        return {"": tensor}
    return {
        f"/{key}{path}": leaf
        for key, part in parts_of(tensor).items()
        for path, leaf in leaves_of(part).items()
    }


def kind_of(tensor: Tensor) -> str:
    """Return a composite's class with its package, or its sparse layout."""
    if not is_subclass(tensor):
        return str(tensor.layout)
    return f"{type(tensor).__module__.partition('.')[0]}.{type(tensor).__qualname__}"


def settings_of(tensor: Any) -> Any:
    """Return what a subclass keeps beside its tensors."""
    if kind_of(tensor) == _FLOAT8_WEIGHT:
        tensor = tensor.detach()  # which leaves the scale behind
    return tensor.__tensor_flatten__()[1] if is_subclass(tensor) else None


def form_of(tensor: Tensor) -> str:
    """Return a text that is equal where equal parts make an equal tensor."""
    if not is_composite(tensor):
        return ""
    inner = "".join(
        f" of {form}" for form in map(form_of, parts_of(tensor).values()) if form
    )
    settings = (
        _VARYING.sub("", f" {settings_of(tensor)!r}") if is_subclass(tensor) else ""
    )
    return f"{kind_of(tensor)}{list(tensor.shape)}{settings}{inner}"


def drop_derived(wrapper: Any) -> None:
    """Forget what a wrapper has computed from values that a load has replaced."""
    if kind_of(wrapper) == _FLOAT8_WEIGHT:
        wrapper._precomputed_scale = None


def known_class(kind: str) -> Any:
    if kind not in _KNOWN:
        return None
    return getattr(import_module(_KNOWN[kind]), kind.partition(".")[2])


def sparse_tensor(kind: str, parts: Mapping[str, Tensor], shape: Shape) -> Tensor:
    """Build a sparse tensor. Its indices are checked, since kernels trust them."""
    values = parts["values"]
    if kind == _COO:
        return torch.sparse_coo_tensor(
            parts["indices"],
            values,
            shape,
            device=values.device,
            check_invariants=True,
            is_coalesced=bool(parts["coalesced"]),
        )
    compressed, plain = (parts[key] for key in _COMPRESSED[kind])
    return torch.sparse_compressed_tensor(
        compressed,
        plain,
        values,
        shape,
        layout=getattr(torch, kind.removeprefix("torch.")),
        device=values.device,
        check_invariants=True,
    )


def copy_sparse(target: Tensor, source: Tensor) -> None:
    """Make ``target`` equal to ``source``, however many values each has."""
    if not target.is_sparse:
        target.resize_as_sparse_(source)
    target.copy_(source)
