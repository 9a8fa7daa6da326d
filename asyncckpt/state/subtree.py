"""A module and its submodules, as torch's ``state_dict`` sees them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    ActivationWrapper,
)
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from asyncckpt.interrupts import always
from asyncckpt.state.guard import run_guarded
from asyncckpt.state.params import Layout


class Subtree:
    """Lists modules by their prefixes, and weights and buffers by their keys."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.tensors: dict[str, Tensor] = {}
        # What FSDP1 or ZeRO-3 left in the place of a weight, by id.
        self.partitioned: dict[int, Tensor] = {}
        self._layout = layout
        self._fsdp_units: list[tuple[nn.Module, str, Any]] = []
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
            # FSDP1's hooks on these wrappers would gather.
            for parent, key, unit in self._fsdp_units:
                parent._modules[key] = unit._fsdp_wrapped_module
            return run_guarded(code, self.partitioned.values(), collectives=collectives)

    def _rewrap(self) -> None:
        for parent, key, unit in self._fsdp_units:
            parent._modules[key] = unit

    def _visit(self, module: nn.Module, prefix: str) -> None:
        self.modules[prefix] = module
        for key, param in self._layout.displaced.get(id(module), {}).items():
            if param.viewed and isinstance(left := getattr(module, key, None), Tensor):
                self.tensors[prefix + key] = self.partitioned[id(left)] = left
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and key not in module._non_persistent_buffers_set:
                self.tensors[prefix + key] = tensor
                if "ds_tensor" in vars(tensor) or "_is_flat_param" in vars(tensor):
                    self.partitioned[id(tensor)] = tensor
        for key, child in module._modules.items():
            if isinstance(child, FullyShardedDataParallel):
                self._fsdp_units.append((module, key, child))
                child = child._fsdp_wrapped_module
            if child is not None:
                hidden = isinstance(module, ActivationWrapper)
                self._visit(child, prefix if hidden else f"{prefix}{key}.")
