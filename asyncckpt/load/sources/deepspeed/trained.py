"""The model and the optimizer, under the names of the weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from asyncckpt.errors import format_truncated
from asyncckpt.format.regions import Shape
from asyncckpt.load.sources.contents import FileTensor, WholeTensor
from asyncckpt.load.sources.deepspeed.errors import refusal
from asyncckpt.load.sources.deepspeed.model_file import ModelFile

_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter")
# It is in the name of a parameter, but not in the key of a state_dict.
_WRAPPER = "_checkpoint_wrapped_module."


@dataclass
class Trained:
    layout: str  # for people to read
    weights: dict[str, Any]
    optimizer: dict[str, Any] | None = None
    loss_scale: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    unreadable: dict[str, str] = field(default_factory=dict)

    def lose_optimizer(self, reason: str) -> None:
        self.optimizer, self.unreadable["optimizer"] = None, reason
        self.notes.append(f"The optimizer's state cannot be read: {reason}.")


def loss_scale_of(fields: Mapping[Any, Any]) -> dict[str, Any] | None:
    """Return a dynamic scale. A fixed one has no last overflow, and is no state."""
    found = {key: fields.get(key) for key in (*_LOSS_SCALE, "cur_hysteresis")}
    found = {k: v for k, v in found.items() if isinstance(v, int | float)}
    return found if all(key in found for key in _LOSS_SCALE) else None


def by_name(
    states: dict[str, dict[str, Any]], groups: list[tuple[dict[str, Any], list[str]]]
) -> dict[str, Any]:
    """Return an optimizer's state_dict. Each group is its options and its weights."""
    for options, names in groups:
        for name in names if "step" in options else ():  # as FusedAdam used to count
            if states.get(name):
                states[name].setdefault("step", options["step"])
    return {
        "state": {name: state for name, state in states.items() if state},
        "param_groups": [options | {"params": names} for options, names in groups],
    }


def key_of(name: str, module: Mapping[str, Any]) -> str:
    """Return what the module's state_dict calls a parameter."""
    plain = name.replace(_WRAPPER, "")
    return plain if name not in module and plain in module else name


def with_masters(
    module: Mapping[str, Any], masters: Mapping[str, FileTensor]
) -> dict[str, Any]:
    """Put each master in the place of its weight, and of those that are tied to it."""
    weights, by_memory = dict(module), {}
    for name, master in masters.items():
        low = module.get(name)
        if isinstance(low, WholeTensor):
            if low.dtype != master.dtype:
                master = replace(master, used_as=low.dtype)
            if prod(low.shape):
                by_memory[low] = master
        weights[name] = master
    for name, low in module.items():
        if name not in masters and isinstance(low, WholeTensor) and low in by_memory:
            weights[name] = by_memory[low]
    return weights


def check_shapes(module: Mapping[str, Any], shapes: Mapping[str, Shape]) -> None:
    """The state_dict must hold the weights as they are, or the masters would not do."""
    for name, shape in shapes.items():
        low = module.get(name)
        if isinstance(low, WholeTensor) and low.shape != shape and 0 not in shape:
            raise refusal(f"a module whose state_dict changes the shape of {name}")


def add_ties(trained: Trained, model: ModelFile, held: Mapping[str, Any]) -> None:
    """Give the weights in ``held`` their other names, by DeepSpeed's own list."""
    weights = trained.weights
    for alias, name in (model.saved.shared_params or {}).items():
        alias, name = key_of(alias, model.module), key_of(name, model.module)
        # The list goes by addresses, and all empty tensors have the same.
        if alias in weights and alias not in held and name in held:
            low, first = model.module.get(alias), model.module.get(name)
            shapes = [getattr(each, "shape", None) for each in (low, first)]
            if first is None or shapes[0] == shapes[1]:
                weights[alias] = weights[name]


def drop_placeholders(trained: Trained, model: ModelFile) -> None:
    """ZeRO-3's module has an empty tensor for each weight, saved elsewhere or not."""
    buffers = {key_of(name, model.module) for name in model.saved.buffer_names}
    lost = [
        name
        for name, value in model.module.items()
        if isinstance(value, WholeTensor)
        and value.shape == (0,)
        and trained.weights.get(name) is value
        and name not in buffers
        and not name.endswith("_extra_state")
    ]
    reason = "they were in no optimizer, and ZeRO-3 did not save them"
    drop(trained, lost, None if model.omits_frozen else reason)


def drop(trained: Trained, names: list[str], reason: str | None) -> None:
    for name in names:
        trained.weights.pop(name, None)
    if names and reason:
        trained.notes.append(f"It lacks {format_truncated(names)}: {reason}.")
