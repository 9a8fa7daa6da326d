"""An optimizer as a list of tensors that it updates, and what is known of its state."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import Struct
from torch import Tensor

from asyncckpt.format import hashes
from asyncckpt.strategies.layout import OptimizerParam


class Family(NamedTuple):
    """Optimizers that keep the same state, all of it elementwise or a single number."""

    name: str
    moments: tuple[str, ...]
    counters: tuple[str, ...] = ("step",)
    integer_counters: bool = False  # not tensors

    def moments_for(self, group: dict[str, Any]) -> list[str]:
        """Return the moments that it keeps under a group's options."""
        options = OPTIONAL_MOMENTS
        kept = [k for k in self.moments if k not in options or group.get(options[k])]
        return kept[:1] if self.name == "Lion" else kept

    def counts_on_device(self, group: dict[str, Any]) -> bool:
        """Whether a counter lies on its weight's device, and not on the host."""
        is_asked = group.get("fused") or group.get("capturable")
        return bool(is_asked or self.name == "ASGD")


ADAM = Family("Adam", ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
# By exact class, since a subclass may keep anything.
TORCH_FAMILIES = {
    "torch.Adam": ADAM,
    "torch.AdamW": ADAM,
    "torch.SGD": Family("SGD", ("momentum_buffer",), ()),
    "torch.Muon": Family("Muon", ("momentum_buffer",), ()),
    "torch.Adamax": Family("Adamax", ("exp_avg", "exp_inf")),
    "torch.NAdam": Family("NAdam", ("exp_avg", "exp_avg_sq"), ("step", "mu_product")),
    "torch.RAdam": Family("RAdam", ("exp_avg", "exp_avg_sq")),
    "torch.RMSprop": Family("RMSprop", ("square_avg", "momentum_buffer", "grad_avg")),
    "torch.Adagrad": Family("Adagrad", ("sum",)),
    "torch.Adadelta": Family("Adadelta", ("square_avg", "acc_delta")),
    "torch.ASGD": Family("ASGD", ("ax",), ("step", "eta", "mu")),
    "torch.Rprop": Family("Rprop", ("prev", "step_size")),
    # These subclasses add only a constructor.
    "torchtitan.Adam": ADAM,
    "torchtitan.AdamW": ADAM,
}
# Moments that an optimizer keeps only when an option asks for them.
OPTIONAL_MOMENTS = {
    "max_exp_avg_sq": "amsgrad",
    "momentum_buffer": "momentum",
    "grad_avg": "centered",
}


class Slot(Struct, eq=False):
    """``key`` in the state of the optimizer ``owner``, in group number ``group``."""

    key: Tensor
    group: int
    owner: Any


class SavedGroup(Struct):
    params: list[str]
    options: Any


class SavedOptimizer(Struct):
    """An optimizer's entry among a rank's values."""

    family: str | None
    groups: list[SavedGroup]
    slots: list[str] = []  # without a family: the label of each, in order
    state_dict: Any = None  # without a family: all of it, but for the groups
    added: Any = None  # with a family: what else its state_dict holds
    tensor_options: list[str] | None = None  # those that it was built with as tensors


@dataclass
class OptimizerView:
    inner: Any  # the innermost torch optimizer
    slots: list[Slot]
    attached: Callable[[], AbstractContextManager[None]] = nullcontext
    after_load: Callable[[], None] | None = None
    # whether the framework holds references to its state's tensors
    keeps_tensors: bool = False
    holders: list[OptimizerParam] = field(default_factory=list)  # one for each slot
    family: Family | None = None
    name: str = ""
    part: int = 0  # its place in the list that has this name

    def group_names(self) -> list[list[str]]:
        names: list[list[str]] = [[] for _ in self.inner.param_groups]
        for slot, holder in zip(self.slots, self.holders, strict=True):
            for param, _ in holder.members:
                names[slot.group].append(param.name)
        return names

    def labels(self) -> list[str]:
        """For each slot, a text that is equal only where it holds the same elements."""
        return [_label(*pair) for pair in zip(self.slots, self.holders, strict=True)]


def slots_of(optimizer: Any) -> list[Slot]:
    return [
        Slot(key, index, optimizer)
        for index, group in enumerate(optimizer.param_groups)
        for key in group["params"]
    ]


def type_name(obj: object) -> str:
    """Return the class with its package, which changes less often than its module."""
    cls = type(obj)
    return f"{cls.__module__.partition('.')[0]}.{cls.__qualname__}"


def state_name(optimizer: str, param: str, key: str) -> str:
    # A parameter that no model owns is named after its optimizer already.
    prefix = "" if param.startswith(f"{optimizer}/") else f"{optimizer}/"
    return f"{prefix}{param}/{key}"


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in group.items() if k not in ("params", "param_names")}


def tensor_options(optimizer: Any) -> list[str]:
    defaults = getattr(optimizer, "defaults", {})
    return [key for key, value in defaults.items() if isinstance(value, Tensor)]


def _label(slot: Slot, holder: OptimizerParam) -> str:
    if not holder.members:
        return f"group_{slot.group}"
    first = holder.members[0][0]
    if len(holder.members) == 1 and not first.scattered:
        like = holder.like
        if (
            like is not None
            and like.shape == first.shape
            and not hasattr(like, "placements")
        ):
            return first.name
    parts = [(param.name, param.region, at) for param, at in holder.members]
    # Checkpoints hold this digest, and 0.1.0's regions had no packing.
    text = repr(parts).replace(", packing=())", ")")
    return f"{first.name}@{hashes.digest(text.encode())[:12]}"
