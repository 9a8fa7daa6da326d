"""Recognises the weights and moments in the ``state_dict`` of an object.

A wrapper written for torch.distributed.checkpoint holds models and optimizers, and
returns their tensors under keys of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.state.guard import storage_id
from asyncckpt.state.models import view_model
from asyncckpt.strategies import family_of, local_of
from asyncckpt.strategies.layout import Layout, Param
from asyncckpt.strategies.subclasses import leaves_of

_DEPTH = 3
_ITEMS = 64  # The most items searched in one container, which may be a replay buffer.


class Held:
    """The modules and optimizers that an object refers to.

    Ask only after calling its ``state_dict``, which may create optimizer state.
    """

    def __init__(self, obj: object, layout: Layout) -> None:
        self._layout = layout
        found = {id(each): each for each in _search(obj, _DEPTH)}.values()
        self.modules = [each for each in found if isinstance(each, nn.Module)]
        self.optimizers = [each for each in found if isinstance(each, Optimizer)]

    def weight_of(self, tensor: Tensor) -> Tensor | None:
        """Return the parameter whose memory ``tensor`` lies in, if any."""
        return self._weights.get(memory_of(tensor))

    def owner_of(self, tensor: Tensor) -> Tensor | None:
        """Return the parameter of which ``tensor`` is a moment, if any."""
        return self._moments.get(memory_of(tensor))

    def is_elementwise(self, tensor: Tensor) -> bool:
        """Whether it is a known optimizer's moment. Equal gradients keep it equal."""
        return memory_of(tensor) in self._elementwise

    def has(self, tensor: Tensor) -> bool:
        """Whether ``tensor`` lies in a weight, a buffer or an optimizer's state."""
        return memory_of(tensor) in self._all

    def replica_of(self, param: Tensor) -> Param | None:
        """Return where ``param`` lies, if DDP keeps it equal on several ranks."""
        found = self._placed.get(id(param))
        is_replica = found and self._layout.is_replicated(found.rule)
        return found if found and is_replica and not found.volatile else None

    @cached_property
    def _weights(self) -> dict[int | None, Tensor]:
        params = (param for module in self.modules for param in module.parameters())
        return {key: param for param in params if (key := memory_of(param))}

    @cached_property
    def _moments(self) -> dict[int | None, Tensor]:
        return {
            key: param
            for param, value in self._state()
            if value.ndim and value.shape == param.shape and (key := memory_of(value))
        }

    @cached_property
    def _elementwise(self) -> set[int | None]:
        return {
            memory_of(value)
            for optimizer in self.optimizers
            if (family := family_of(optimizer))
            for state in optimizer.state.values()
            if isinstance(state, dict)
            for key in family.moments
            if isinstance(value := state.get(key), Tensor)
        }

    @cached_property
    def _all(self) -> set[int | None]:
        buffers = (buffer for module in self.modules for buffer in module.buffers())
        tensors = (*buffers, *(value for _, value in self._state()))
        return {*self._weights, *map(memory_of, tensors)} - {None}

    @cached_property
    def _placed(self) -> dict[int, Param]:
        # A layout apart, so that the job's own does not come to list these weights.
        own = self._layout
        layout = Layout(own.rank, own.ranks, groups=own.groups)
        for module in self.modules:
            if isinstance(
                getattr(module, "_orig_mod", module), DistributedDataParallel
            ):
                with suppress(UnsupportedStateError):  # Then each rank stores its own.
                    view_model("", module, layout)
        return layout.params

    def _state(self) -> Iterator[tuple[Tensor, Tensor]]:
        for optimizer in self.optimizers:
            for param, state in getattr(optimizer, "state", {}).items():
                if isinstance(param, Tensor) and isinstance(state, dict):
                    values = state.values()
                    yield from ((param, v) for v in values if isinstance(v, Tensor))


def memory_of(tensor: Tensor) -> int | None:
    """Return a number that a tensor's local part shares with its views."""
    if is_lazy(tensor):
        return None
    local = next(iter(leaves_of(local_of(tensor)).values()), tensor)
    return storage_id(local) if local.layout is torch.strided else None


def _search(obj: object, depth: int) -> Iterator[object]:
    if isinstance(obj, nn.Module):
        yield obj
    elif isinstance(obj, Optimizer):
        yield obj
        # A container of optimizers, or accelerate's wrapper, has the real ones inside.
        if depth:
            inner = vars(obj).get("optimizers") or vars(obj).get("optimizer")
            yield from _search(inner, 1 if isinstance(inner, list) else 0)
    elif depth and not isinstance(obj, type | Tensor):
        is_container = isinstance(obj, list | tuple | dict)
        held = obj if is_container else getattr(obj, "__dict__", ())
        items = held.values() if isinstance(held, dict) else held
        for item in islice(items, _ITEMS):  # type: ignore[arg-type]
            yield from _search(item, depth - 1)
