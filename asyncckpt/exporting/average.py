"""A model with the shadows of diffusers' ``EMAModel`` in place of its weights."""

from __future__ import annotations

from dataclasses import replace

from msgspec import structs

from asyncckpt.exporting.model import StoredModel, refusal
from asyncckpt.format import trees
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.stored_values import stored_values

BY_COPY_TO = "Load the checkpoint, and call copy_to and then save_pretrained."


def averaged_model(
    saved: Saved, name: str, keys: list[str], model: StoredModel
) -> StoredModel:
    """``keys`` names the weight of each shadow."""
    shadows = _shadows(saved, name)
    if saved.manifest.components[model.name].staged:
        raise refusal(name, f"ranks held different parts of {model.name}", BY_COPY_TO)
    if len(shadows) != len(keys):
        raise refusal(name, "its state_dict does not list its shadows", BY_COPY_TO)
    by_weight: dict[int, TensorInfo] = {}
    for key, shadow in zip(keys, shadows, strict=True):
        weight = model.tensors.get(key)
        if not (weight and shadow and weight.shape == shadow.shape):
            reason = f"the checkpoint does not have both {key} and its shadow"
            raise refusal(name, reason, BY_COPY_TO)
        if saved.is_bound_to_ranks(weight):
            raise refusal(name, f"each rank had a {key} of its own", BY_COPY_TO)
        # copy_to casts a shadow to the type of its weight.
        used_as = weight.used_as or weight.dtype
        by_weight[id(weight)] = structs.replace(shadow, kind="weight", used_as=used_as)
    own = model.tensors
    return replace(
        model,
        name=name,
        tensors={key: by_weight.get(id(weight), weight) for key, weight in own.items()},
        averaged={key for key, weight in own.items() if id(weight) in by_weight},
        unaveraged=own,
    )


def _shadows(saved: Saved, name: str) -> list[TensorInfo | None]:
    for stored in stored_values(saved, name):
        listed = trees.children(stored.value).get("shadow_params")
        return [stored.tensor(node) for node in trees.children(listed).values()]
    return []
