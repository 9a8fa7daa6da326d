"""What pruning changes in a job, and Lightning does not save."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import prune

from asyncckpt import Checkpoint
from asyncckpt.integrations.lightning.packages import callbacks_of


def add_masks(module: nn.Module, source: Checkpoint) -> None:
    """Give each weight that the saved run had pruned a place for its mask."""
    saved = set(source.names())
    for key in dict(module.named_parameters()):
        if {f"model/{key}_orig", f"model/{key}_mask"} <= saved:
            owner, _, name = key.rpartition(".")
            prune.identity(module.get_submodule(owner), name)


def initial_weights(trainer: Any) -> list[Tensor | None]:
    """Those that a lottery ticket goes back to. None for one in the weight's memory."""
    return [
        None if initial.data_ptr() == live.data_ptr() else initial.detach()
        for initial, live in _tickets(trainer)
    ]


def restore_initial_weights(trainer: Any, saved: list[Tensor | None]) -> None:
    for (initial, live), value in zip(_tickets(trainer), saved, strict=False):
        initial.data = live.data if value is None else value


def _tickets(trainer: Any) -> Iterator[tuple[Tensor, Tensor]]:
    for callback in callbacks_of(trainer, "ModelPruning"):
        for layer in (callback._original_layers or {}).values():
            for index, name in layer["names"]:
                module, _ = callback._parameters_to_prune[index]
                live = getattr(module, f"{name}_orig", getattr(module, name))
                if isinstance(initial := getattr(layer["data"], name), Tensor):
                    yield initial, live
