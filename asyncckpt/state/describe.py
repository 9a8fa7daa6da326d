"""What an export needs to know of a model, besides its weights.

This runs on one rank, in the stall. So it reads no tensor and calls no ``state_dict``:
under FSDP or ZeRO either can be a collective.
"""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any
from weakref import WeakKeyDictionary

import msgspec
from msgspec.structs import replace
from torch import nn
from torch.optim.swa_utils import AveragedModel

from asyncckpt import strategies
from asyncckpt.format.description import Description
from asyncckpt.state import describe_hub
from asyncckpt.state.credentials import is_secret_key, without_secrets
from asyncckpt.state.describe_diffusers import diffusers_model
from asyncckpt.strategies.layout import Param

_known: WeakKeyDictionary[nn.Module, tuple[object, dict[str, Any]]]
_known = WeakKeyDictionary()


def describe(
    model: nn.Module, component: str, params: Sequence[Param]
) -> dict[str, Any]:
    """Describe the model in JSON's types. It never raises, so no save fails."""
    start = f"{component}/"
    if isinstance(model, AveragedModel):
        inside = [p for p in params if p.name.startswith(f"{start}module.")]
        if len(inside) == len(params) - 1:  # A subclass has added no weights.
            inner = _described(
                strategies.unwrap(model.module), f"{start}module.", inside
            )
            return {"actual": inner.get("actual", inner) | {"under": "module."}}
    return _described(model, start, params)


def _described(model: nn.Module, start: str, params: Sequence[Param]) -> dict[str, Any]:
    try:
        return _cached(model, start, params)
    except Exception as error:
        # Leave out the error's text, which may quote a config.
        obstacle = f"reading its config raised {type(error).__name__} during the save"
        return {"obstacle": obstacle}


def _cached(model: Any, start: str, params: Sequence[Param]) -> dict[str, Any]:
    is_transformers = _is(model, "transformers.modeling_utils", "PreTrainedModel")
    if _is(model, "peft.peft_model", "PeftModel") or (
        is_transformers and getattr(model, "_hf_peft_config_loaded", False)
    ):
        read = describe_hub.peft_model
    elif is_transformers:
        read = describe_hub.transformers_model
    elif _is(model, "diffusers.models.modeling_utils", "ModelMixin"):
        read = diffusers_model
    else:
        return {}
    facts = (
        [(param.name, param.aliases, param.frozen, param.shape) for param in params],
        repr(_contents(describe_hub.settings(model))),
    )
    known = _known.get(model)
    if known is None or known[0] != facts:
        named = {
            name.removeprefix(start): param
            for param in params
            for name in (param.name, *param.aliases)
        }
        known = _known[model] = facts, _stored(read(model, named))
    return known[1]


def _is(model: nn.Module, module: str, name: str) -> bool:
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def _contents(configs: Mapping[str, Any], depth: int = 0) -> dict[str, Any]:
    """Nested configs as dicts. A config's own ``repr`` takes a millisecond or more."""
    return {
        key: _contents(vars(value), depth + 1)
        if depth < 4 and hasattr(value, "to_dict") and hasattr(value, "__dict__")
        else value
        for key, value in configs.items()
    }


def _stored(description: Description) -> dict[str, Any]:
    # Use the manifest's own encoder now, so that a value that it refuses cannot fail a
    # commit.
    stored: dict[str, Any] = msgspec.json.decode(
        msgspec.json.encode(_cleaned(description))
    )
    msgspec.convert(stored, Description)
    return stored


def _cleaned(description: Description) -> Description:
    adapter, actual = description.adapter, description.actual
    return replace(
        description,
        config=_plain(description.config),
        generation_config=_plain(description.generation_config),
        adapter=adapter and replace(adapter, config=_plain(adapter.config)),
        actual=actual and _cleaned(actual),
    )


def _plain(value: Any, depth: int = 0) -> Any:
    """``value`` in JSON's types, without credentials."""
    if depth > 32:
        raise RecursionError
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, Mapping):
        return {
            str(key): _plain(item, depth + 1)
            for key, item in value.items()
            # A number is no secret: a classifier may have the label "password".
            if not (isinstance(item, str | Mapping) and is_secret_key(str(key)))
        }
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"__float__": json.dumps(value)}  # as transformers writes it
    if value is None or isinstance(value, bool | int | float):
        return value
    if hasattr(value, "tolist"):  # NumPy's numbers
        return _plain(value.tolist(), depth + 1)
    return without_secrets(str(value))
