"""The hyperparameters that a program set at its launch, before training changed them.

A load compares this launch's with the saved run's. Comparing with the saved values
alone would report each rate that has decayed.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

# For each setting, the values that it may have had at the launch.
Candidates = dict[str, list[Any]]

# Lists that torch's schedulers derive from arguments with other names.
_DERIVED = ("schedule_phase", "step_ratio", "total_size")
_PROGRESS = ("last_epoch", "last_batch_iteration", "base_lr", "optimizer")


class Launch:
    """Remembers each optimizer and scheduler as it was before training began."""

    def __init__(self) -> None:
        self._seen: WeakKeyDictionary[Any, list[Candidates]] = WeakKeyDictionary()
        self.is_over = False  # set by the first save or load

    def note(self, optimizers: list[Any], schedulers: list[Any]) -> None:
        """Record the settings. Before training, a later call replaces them."""
        if not (self.is_over or any(map(_has_state, optimizers))):
            self._seen.clear()
        for optimizer in optimizers:
            self.of_optimizer(optimizer)
        for scheduler in schedulers:
            self.of_scheduler(scheduler)

    def of_optimizer(
        self, optimizer: Any, *, trained: bool = False
    ) -> list[Candidates]:
        """Return each group's settings. If ``trained``, add the defaults too."""
        seen = self._seen.setdefault(optimizer, [])
        for group in optimizer.param_groups[len(seen) :]:
            late = trained or _has_state(optimizer)
            found = {key: [value] for key, value in _plain_items(group)}
            for key, default in _plain_items(getattr(optimizer, "defaults", {})):
                if late and default not in found.get(key, [default]):
                    found[key].append(default)
            seen.append(found)
        return seen

    def of_scheduler(self, scheduler: Any) -> list[Candidates]:
        """Return one entry, or none if its class cannot be remembered."""
        try:
            if scheduler not in self._seen:
                found = scheduler_settings(scheduler)
                self._seen[scheduler] = [{key: [value] for key, value in found.items()}]
            return self._seen[scheduler]
        except TypeError:  # Its class has no hash or allows no weak reference.
            return []


def is_scheduler(obj: Any) -> bool:
    """Recognise one by its attributes: timm's and DeepSpeed's have no base in torch."""
    optimizer = getattr(obj, "__dict__", {}).get("optimizer")
    return hasattr(optimizer, "param_groups") and not hasattr(obj, "param_groups")


def without_anneal_func(state: Any) -> Any:
    """torch 2.9's SWALR has this function in its state. A new one makes its own."""
    if type(state) is not dict:
        return state
    kept = {k: v for k, v in state.items() if k != "anneal_func" or not callable(v)}
    if type(inner := kept.get("_schedulers")) is list:
        kept["_schedulers"] = list(map(without_anneal_func, inner))
    return kept


def scheduler_settings(scheduler: Any) -> dict[str, Any]:
    """The attributes of a scheduler that its constructor takes as arguments."""
    found = {}
    arguments = _arguments(scheduler.__class__)
    for key, value in getattr(scheduler, "__dict__", {}).items():
        if key == "_schedulers":
            for index, inner in enumerate(value):
                for name, setting in scheduler_settings(inner).items():
                    found[f"{key}[{index}].{name}"] = setting
        elif key == "lr_lambdas":  # torch restores the attributes of callable objects.
            for index, function in enumerate(value):
                for name, setting in scheduler_settings(function).items():
                    found[f"{key}[{index}].{name}"] = setting
        elif _stem(key) in arguments and (setting := plain(value)) is not None:
            found[key] = setting
    return found


def plain(value: Any) -> Any:
    """``value`` in JSON's types, or None if it is no hyperparameter."""
    if isinstance(value, Tensor):
        is_number = type(value) is Tensor and value.numel() == 1 and not value.is_meta
        # As it was typed: 0.01, and not the float32 that is nearest to that.
        return plain(float(f"{value.item():.7g}")) if is_number else None
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else repr(value)
    if isinstance(value, bool | str) or (isinstance(value, int) and abs(value) < 2**63):
        return value
    if isinstance(value, dict) and len(value) <= 64:
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple) and len(value) <= 64:
        return [plain(item) for item in value]
    return None


def _has_state(optimizer: Any) -> bool:
    return any(getattr(optimizer, "state", {}).values())


def _plain_items(options: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in options.items():
        if key not in ("params", "param_names") and (found := plain(value)) is not None:
            yield str(key), found


@cache
def _arguments(cls: type) -> frozenset[str]:
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    names = {
        _stem(name)
        for constructor in filter(inspect.isfunction, constructors)
        for name in inspect.signature(constructor).parameters
    }
    return frozenset(names.union(_DERIVED).difference(_PROGRESS))


def _stem(name: str) -> str:
    return name.lstrip("_").removesuffix("s")
