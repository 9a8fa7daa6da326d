"""Finds a model in a checkpoint: its description, and its tensors by their keys."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec import Struct

from asyncckpt.errors import (
    DamagedCheckpointError,
    UnsupportedStateError,
    UsageError,
    format_truncated,
)
from asyncckpt.format import values
from asyncckpt.format.description import Description
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import TensorInfo


@dataclass
class StoredModel:
    name: str
    type: str
    description: Description
    tensors: dict[str, TensorInfo]  # the names of a tied weight share one object
    extra: list[str] = field(default_factory=list)  # of those, the modules' extra state
    left_out: list[str] = field(default_factory=list)  # keys that hold no tensor
    edited: list[str] = field(default_factory=list)  # keys that a hook drops or renames


class _Named(Struct):
    name: str


class _Keys(Struct):
    renamed: dict[str, str] = {}
    omitted: list[str] = []


class _Details(Struct):
    keys: dict[str, _Keys] = {}


class _Extras(Struct):
    """What modules add to a ``state_dict``: by the module's prefix, then by key."""

    value: dict[str, dict[str, Any]]
    tensors: list[_Named] = []
    details: _Details = msgspec.field(default_factory=_Details)


def refusal(model: str, reason: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"Cannot export {model}: {reason}. Load the checkpoint into the model, and "
        "call save_pretrained."
    )


def find_model(saved: Saved, name: str) -> StoredModel:
    components = saved.manifest.components
    models = [key for key, found in components.items() if found.kind == "model"]
    if name not in models:
        hint = (
            f"Choose from {format_truncated(map(repr, models))}."
            if models
            else "It has none."
        )
        raise UsageError(f"The checkpoint has no model {name!r}. {hint}")
    try:
        description = msgspec.convert(components[name].export, Description)
    except (msgspec.ValidationError, RecursionError) as error:
        raise DamagedCheckpointError(
            f"the description of {name} is malformed: {error}"
        ) from None
    description = description.actual or description
    start = f"{name}/{description.under}"
    tensors = {
        key.removeprefix(start): tensor
        for key, tensor in saved.tensors.items()
        if key.startswith(start) and tensor.kind in ("weight", "buffer")
    }
    model = StoredModel(name, components[name].type, description, tensors)
    _add_extra_state(saved, model, 0)
    return model


def _add_extra_state(saved: Saved, model: StoredModel, rank: int) -> None:
    if not (packed := saved.index(rank).values.get(model.name)):
        return
    extras, under = values.parse(packed, _Extras), model.description.under
    found = {
        number: saved.tensors.get(named.name)
        for number, named in enumerate(extras.tensors)
    }
    for prefix, entries in extras.value.items():
        for key, node in entries.items():
            if not (prefix + key).startswith(under):
                continue
            name = (prefix + key).removeprefix(under)
            match node:
                case {"$": "tensor", "v": int(at)} if tensor := found.get(at):
                    model.tensors[name] = tensor
                    model.extra.append(name)
                case _:
                    model.left_out.append(name)
    for prefix, keys in extras.details.keys.items():
        model.edited += [prefix + key for key in (*keys.renamed, *keys.omitted)]
