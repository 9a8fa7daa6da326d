"""The tensors of an export, under the names and shapes of ``save_pretrained``."""

from __future__ import annotations

from collections.abc import Collection
from math import prod

from asyncckpt.errors import (
    DamagedCheckpointError,
    UnsupportedStateError,
    format_truncated,
)
from asyncckpt.exporting.model import StoredModel, refusal
from asyncckpt.format.conversion import Step, Weight, nth, shape_of, weights_in
from asyncckpt.format.description import FUSED, Original
from asyncckpt.format.manifest import Manifest

_MAX_TENSORS = 1 << 20
_MAX_GROWTH = 16  # Padding may add elements, but a manifest is not trusted.


def original_of(model: StoredModel, manifest: Manifest) -> Original:
    """Return the record of the original format, or refuse for the lack of one."""
    description, name = model.description, f"{model.name} in its original format"
    if (original := description.original) is None:
        if description.obstacle:
            raise refusal(name, description.obstacle)
        if manifest.is_imported and not description.library:
            raise UnsupportedStateError(
                f"Cannot export {name}: another tool saved it, with no record of that "
                "format. Load it into the model and save it again, or export it "
                "without original_format."
            )
        if _may_differ(model, manifest):
            raise UnsupportedStateError(
                f"Cannot export {name}: an earlier asyncckpt saved it, and did not "
                "record that format. Load it and save it again, or export it without "
                "original_format."
            )
        return Original()
    if original.obstacle:
        raise refusal(name, original.obstacle)
    if model.edited:
        edited = format_truncated(model.edited, 3)
        raise refusal(name, f"its own state_dict code drops or renames {edited}")
    if model.extra and original.has_rules:
        extra = format_truncated(model.extra, 3)
        raise refusal(name, f"transformers might convert the extra state {extra}")
    return original


def _may_differ(model: StoredModel, manifest: Manifest) -> bool:
    """Whether an export of a checkpoint of 0.1.0 may differ from the original format.

    That version did not see the conversions of transformers 4, nor any under FSDP2.
    """
    description = model.description
    if description.library != "transformers":
        return model.type == "AveragedModel" and not description.under
    return (
        FUSED in description.warnings
        or bool(model.edited or model.extra)
        or str((description.config or {}).get("transformers_version")).startswith("4.")
        or any(label in manifest.strategy for label in ("FSDP2", "HSDP"))
    )


def original_steps(
    model: StoredModel, original: Original, kept: Collection[str]
) -> list[tuple[str, Step]]:
    """Return what is made of the weights in ``kept``, in the order of its reads."""
    from asyncckpt.exporting.convert import first_element  # It imports torch.

    try:
        converted = _converted(model, original, kept)
    except (ValueError, IndexError) as error:
        raise DamagedCheckpointError(
            f"the description of {model.name} is malformed: {error}"
        ) from None
    used = {weight.name for _, step in converted for weight in weights_in(step)}
    renamed = model.description.renamed | original.renamed
    plain: list[tuple[str, Step]] = [
        (renamed.get(name, name), Weight(name, model.tensors[name].shape))
        for name in kept
        if name not in used
    ]
    places = {name: at for at, name in enumerate(kept)}

    def place(entry: tuple[str, Step]) -> tuple[int, tuple[int, ...]]:
        name, offset = first_element(entry[1])
        return places.get(name, 0), offset

    return sorted(plain + converted, key=place)


def _converted(
    model: StoredModel, original: Original, kept: Collection[str]
) -> list[tuple[str, Step]]:
    converted: list[tuple[str, Step]] = []
    room = _MAX_GROWTH * sum(prod(tensor.shape) for tensor in model.tensors.values())
    for first, series in original.converted.items():
        room -= series.count * prod(shape_of(series.first))
        if room < 0 or not 0 < series.count <= _MAX_TENSORS - len(converted):
            raise ValueError("it is far larger than the model")
        shape_of(nth(series.first, series.count - 1))
        if not (weights := list(weights_in(series.first))):
            raise ValueError(f"{first} is made of no weight")
        if all(w.name in model.tensors and w.name not in kept for w in weights):
            continue  # They are tied to weights of another pipeline stage.
        for weight in weights:
            name = weight.name
            if name not in kept or model.tensors[name].shape != weight.shape:
                raise refusal(
                    f"{model.name} in its original format",
                    f"{first} needs a {name} of shape {list(weight.shape)}, which the "
                    "checkpoint does not have",
                )
        converted += [
            (series.name(first, index), nth(series.first, index))
            for index in range(series.count)
        ]
    return converted
