"""Finds the model that a component is, wraps or averages."""

from __future__ import annotations

import msgspec
from msgspec import Struct

from asyncckpt.errors import DamagedCheckpointError, UsageError, format_truncated
from asyncckpt.exporting.average import BY_COPY_TO, averaged_model
from asyncckpt.exporting.model import StoredModel, refusal
from asyncckpt.exporting.wrapped import add_wrapped_tensors
from asyncckpt.format import trees, values
from asyncckpt.format.description import Description
from asyncckpt.format.manifest import Saved
from asyncckpt.format.stored_values import stored_values


class _Keys(Struct):
    renamed: dict[str, str] = {}
    omitted: list[str] = []


class _Details(Struct):
    keys: dict[str, _Keys] = {}


def find_model(saved: Saved, name: str) -> StoredModel:
    description = _description(saved, name)
    if average := description.average:
        if description.obstacle:
            raise refusal(name, description.obstacle, BY_COPY_TO)
        model = _model(saved, average.model, _description(saved, average.model))
        return averaged_model(saved, name, average.weights, model)
    return _model(saved, name, description)


def _description(saved: Saved, name: str) -> Description:
    components = saved.manifest.components
    models = [key for key, c in components.items() if c.kind == "model" or c.export]
    if name not in models:
        listed = format_truncated(map(repr, models))
        hint = f"Choose from {listed}." if models else "It has none."
        if name in components and components[name].kind == "object":
            hint += (
                " An object is one only if it is an EMAModel or has a model as an "
                "attribute, and not in a checkpoint of asyncckpt 0.1.0."
            )
        raise UsageError(f"The checkpoint has no model {name!r}. {hint}")
    try:
        return msgspec.convert(components[name].export, Description)
    except (msgspec.ValidationError, RecursionError) as error:
        raise DamagedCheckpointError(
            f"the description of {name} is malformed: {error}"
        ) from None


def _model(saved: Saved, name: str, description: Description) -> StoredModel:
    component = saved.manifest.components[name]
    model = StoredModel(name, component.type, description.actual or description)
    if description.wrapped:
        add_wrapped_tensors(saved, model, description.wrapped)
    elif component.kind == "model":
        for key, tensor in saved.tensors.items():
            if key.startswith(f"{name}/") and tensor.kind in ("weight", "buffer"):
                model.tensors[key[len(name) + 1 :]] = tensor
        _add_extra_state(saved, model)
    else:
        raise refusal(name, description.obstacle or "it holds no model")
    if under := model.description.under:
        found = ((k, t) for k, t in model.tensors.items() if k.startswith(under))
        model.tensors = {key.removeprefix(under): tensor for key, tensor in found}
    return model


def _add_extra_state(saved: Saved, model: StoredModel) -> None:
    """Add what modules add to a ``state_dict``, which is stored by module and key."""
    for stored in stored_values(saved, model.name):
        for prefix, entries in trees.children(stored.value).items():
            for key, node in trees.children(entries).items():
                if tensor := stored.tensor(node):
                    model.tensors[f"{prefix}{key}"] = tensor
                    model.extra.append(f"{prefix}{key}")
                else:
                    model.left_out.append(f"{prefix}{key}")
        details = values.convert(stored.details, _Details, "a model's details are")
        for prefix, keys in details.keys.items():
            model.edited += [prefix + key for key in (*keys.renamed, *keys.omitted)]
