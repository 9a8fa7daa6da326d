"""Recognises weights among the tensors that a plain object's ``state_dict`` returns."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from asyncckpt.state.guard import storage_id

_DEPTH = 3
_ITEMS = 64  # are looked at in each container, which may be a replay buffer


class HeldWeights:
    """The weights of the modules that an object refers to, and any view of them."""

    def __init__(self, obj: object) -> None:
        self._obj = obj

    def __contains__(self, tensor: object) -> bool:
        return _storage(tensor) in self.storages

    @cached_property
    def storages(self) -> set[int]:
        modules = _modules_in(self._obj, _DEPTH)
        found = (_storage(param) for module in modules for param in module.parameters())
        return set(filter(None, found))


def _storage(tensor: object) -> int | None:
    if not isinstance(tensor, Tensor) or isinstance(tensor, DTensor) or is_lazy(tensor):
        return None
    return storage_id(tensor) if tensor.layout is torch.strided else None


def _modules_in(obj: object, depth: int) -> Iterator[nn.Module]:
    if isinstance(obj, nn.Module):
        yield obj
    elif depth and not isinstance(obj, type | Tensor):
        is_container = isinstance(obj, list | tuple | dict)
        held = obj if is_container else getattr(obj, "__dict__", ())
        items = held.values() if isinstance(held, dict) else held
        for item in islice(items, _ITEMS):  # type: ignore[arg-type]
            yield from _modules_in(item, depth - 1)
