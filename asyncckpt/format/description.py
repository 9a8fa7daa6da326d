"""What a manifest records of a model for `export`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from asyncckpt.format.conversion import Series

# Recorded among a model's warnings. Checkpoints of 0.1.0 are known by these very words.
FUSED = (
    "The weights are laid out as transformers holds them in memory, as by "
    "save_pretrained(save_original_format=False). For other programs, load the "
    "export and call save_pretrained."
)


class Adapter(Struct, frozen=True, omit_defaults=True):
    """A model's active adapter."""

    name: str
    config: dict[str, Any]
    prefix: str = ""  # what the file has before the model's own names
    also: list[str] = []  # weights of the base model that were trained or resized
    others: list[str] = []  # the adapters that were not active
    without: list[str] = []  # names of its weights that PEFT ties again at a load


class Original(Struct, frozen=True, omit_defaults=True):
    """How the files of transformers' ``save_pretrained`` differ from an export's."""

    renamed: dict[str, str] = {}  # goes before ``Description.renamed``
    converted: dict[str, Series] = {}  # these take the place of the weights in them
    has_rules: bool = False  # transformers might convert a module's extra state too
    obstacle: str = ""  # stands in place of ``Description.obstacle``


class Description(Struct, frozen=True, omit_defaults=True):
    """``Component.export``. Its names are those of the model's ``state_dict``."""

    library: str = ""  # "transformers", "diffusers", "peft", or none
    config: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None
    tied: dict[str, str] = {}  # what a load ties again, each with its source
    omitted: list[str] = []
    renamed: dict[str, str] = {}  # to the names that the Hub's files have
    float32: dict[str, list[str]] = {}  # by dtype, parts of names that are not cast
    adapter: Adapter | None = None
    warnings: list[str] = []
    obstacle: str = ""  # why no export would load as this model
    original: Original | None = None
    under: str = ""  # what the stored names have before the model's own
    # Stands in place of all the above. 0.1.0 would misread it, and does not look here.
    actual: Description | None = None


def merge(descriptions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the descriptions of a model's stages, in JSON's types."""
    merged: dict[str, Any] = {}
    for description in descriptions:
        for key, value in description.items():
            known = merged.setdefault(key, value)
            if known == value or key in ("config", "generation_config"):
                continue
            if isinstance(known, dict) and isinstance(value, dict):
                merged[key] = merge([known, value])
            elif isinstance(known, list) and isinstance(value, list):
                merged[key] = known + [item for item in value if item not in known]
    return merged
