"""Runs a program's saving or loading code on a sharded object, where that is safe."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from asyncckpt.interrupts import always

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
    """A number that a tensor shares with its views. An address could be 0."""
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
