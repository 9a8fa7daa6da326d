"""Pairs the shadows of diffusers' ``EMAModel``, which have no names, with weights."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncckpt.errors import format_truncated
from asyncckpt.strategies.layout import Param


@dataclass(frozen=True)
class AveragedCandidate:
    """A model that might be the averaged one."""

    weights: Sequence[Param]  # in the order of ``parameters``
    is_stepped: bool  # by an optimizer of the job


def is_average(obj: object) -> bool:
    return isinstance(obj, _ema_class())


def describe_average(
    ema: Any, models: Mapping[str, AveragedCandidate]
) -> dict[str, Any]:
    """The shadows must fit all weights of just one model, or all that it trains."""
    if type(ema).copy_to is not _ema_class().copy_to:
        return _unpaired("its class has a copy_to of its own")
    shadows = getattr(ema, "shadow_params", None) or ()
    shapes = [getattr(shadow, "shape", None) for shadow in shadows]
    fitting = {}
    for name, model in models.items():
        trained = [param for param in model.weights if not param.frozen]
        if not (trained or model.is_stepped):  # Nobody averages what never changes.
            continue
        for params in model.weights, trained:
            if params and [param.shape for param in params] == shapes:
                fitting[name] = params
    if not fitting:
        return _unpaired(
            "its shadows fit neither all weights nor the trainable ones of any model "
            "that the job trains"
        )
    if len(fitting) > 1:
        return _unpaired(f"its shadows fit each of {format_truncated(fitting)}")
    ((name, params),) = fitting.items()
    names = [param.name[len(name) + 1 :] for param in params]
    return {"average": {"model": name, "weights": names}}


def _unpaired(reason: str) -> dict[str, Any]:
    return {"average": {"model": "", "weights": []}, "obstacle": reason}


def _ema_class() -> Any:
    return getattr(sys.modules.get("diffusers.training_utils"), "EMAModel", ())
