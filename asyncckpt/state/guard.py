"""Runs a program's saving or loading code on a module, and stops a gather."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from asyncckpt import strategies
from asyncckpt.interrupts import always
from asyncckpt.strategies.layout import Layout

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


class NeedsWholeWeights(Exception):
    """The code gathered, or computed with a weight that this rank holds a part of."""


def run_guarded(
    code: Callable[[], Any], partitioned: Iterable[Tensor], *, collectives: bool
) -> Any:
    """Call ``code``, and stop it before it reads or writes a ``partitioned`` tensor.

    FSDP1 and ZeRO-3 leave such tensors in a module in place of its weights. Without
    ``collectives`` it is also stopped before one, since a save waits for no other rank.
    """
    guard = _Guard({storage_id(tensor) for tensor in partitioned}, collectives)
    with always(guard.leave):
        guard.__enter__()
        result = code()
    if guard.stopped:  # The code caught the exception.
        raise NeedsWholeWeights
    return result


def storage_id(tensor: Tensor) -> int:
    """Return a number that a tensor shares with its views, even if they are empty."""
    return int(tensor.untyped_storage()._cdata)


class _Guard(TorchDispatchMode):
    def __init__(self, partitioned: set[int], collectives: bool) -> None:
        super().__init__()
        self._partitioned, self._collectives = partitioned, collectives
        self.stopped = False

    def leave(self) -> None:
        if torch.utils._python_dispatch._get_current_dispatch_mode() is self:
            self.__exit__(None, None, None)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(cls, DTensor) for cls in types):
            return NotImplemented  # DTensor calls again, with its local operations.
        touched = [
            leaf
            for leaf in tree_leaves((args, kwargs))
            if isinstance(leaf, Tensor)
            and leaf.layout is torch.strided
            and storage_id(leaf) in self._partitioned
        ]
        if func is torch.ops.aten.copy_.default and len(touched) == 2:
            return args[0]  # A weight is loaded from its own placeholder.
        if (touched and func is not torch.ops.aten.detach.default) or (
            func.namespace in _COLLECTIVES and not self._collectives
        ):
            self.stopped = True
            raise NeedsWholeWeights
        return func(*args, **(kwargs or {}))


class Subtree:
    """Lists modules by their prefixes, and weights and buffers by their keys."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.tensors: dict[str, Tensor] = {}
        # What FSDP1 or ZeRO-3 left in the place of a weight, by id.
        self.partitioned: dict[int, Tensor] = {}
        self._layout = layout
        # Wrappers whose hooks would gather: the parent, the key, it, and its module.
        self._gathering: list[tuple[nn.Module, str, Any, Any]] = []
        self._visit(module, "")

    @property
    def is_sharded(self) -> bool:
        return bool(self.partitioned) or any(
            isinstance(tensor, DTensor) for tensor in self.tensors.values()
        )

    def run(self, code: Callable[[], Any], *, collectives: bool) -> Any:
        """Call saving or loading code. A gather raises ``NeedsWholeWeights``."""
        if not self.is_sharded:
            return code()
        with always(self._rewrap):
            for parent, key, _, inner in self._gathering:
                parent._modules[key] = inner
            return run_guarded(code, self.partitioned.values(), collectives=collectives)

    def _rewrap(self) -> None:
        for parent, key, wrapper, _ in self._gathering:
            parent._modules[key] = wrapper

    def _visit(self, module: nn.Module, prefix: str) -> None:
        self.modules[prefix] = module
        for key, param in self._layout.displaced.get(id(module), {}).items():
            if param.viewed and isinstance(left := getattr(module, key, None), Tensor):
                self.tensors[prefix + key] = self.partitioned[id(left)] = left
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and key not in module._non_persistent_buffers_set:
                self.tensors[prefix + key] = tensor
                if strategies.of(tensor).is_placeholder(tensor):
                    self.partitioned[id(tensor)] = tensor
        hidden = (own := strategies.wrapper_of(type(module))) and not own.in_keys
        for key, child in module._modules.items():
            wrapper = strategies.wrapper_of(type(child))
            if wrapper and wrapper.gathers and not wrapper.in_keys:
                inner = getattr(child, wrapper.attribute)
                self._gathering.append((module, key, child, inner))
                child = inner
            if child is not None:
                self._visit(child, prefix if hidden else f"{prefix}{key}.")
