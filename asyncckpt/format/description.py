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


class Average(Struct, frozen=True):
    """The model that an ``EMAModel`` follows, and the weight of each shadow."""

    model: str
    weights: list[str]


class Wrapped(Struct, frozen=True):
    """The keys of the model inside an object."""

    weights: list[str]
    buffers: list[str]
    aliases: dict[str, str]  # the further keys of a tied tensor, each with its first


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
    average: Average | None = None
    wrapped: Wrapped | None = None
    # What to export instead. 0.1.0 would misread it, and does not look here.
    actual: Description | None = None


def merge(descriptions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Join the descriptions of a model's stages, in JSON's types."""
    merged = descriptions[0] if descriptions else {}
    for other in descriptions[1:]:
        if other != merged:
            merged = _merge_two(merged, other)
    return merged


def _merge_two(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    merged = _union(one, other)
    if "actual" in one and "actual" in other:
        merged["actual"] = _merge_two(one["actual"], other["actual"])
    elif "actual" in merged:
        del merged["actual"]
    if not ("original" in one and "original" in other):
        merged.pop("original", None)
    if "average" in merged:
        merged["obstacle"] = "its parts average different weights"
    elif one.get("library") != other.get("library") or (
        one.get("adapter", {}).get("config") != other.get("adapter", {}).get("config")
    ):
        merged.setdefault("obstacle", "its parts are different kinds of model")
    elif one.get("config") != other.get("config"):
        warning = "The parts of the model had different configs. This is the first's."
        merged["warnings"] = list(dict.fromkeys((*merged.get("warnings", ()), warning)))
    return merged


def _union(one: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """Join dicts and lists of names. Of any other two values, the first stands."""
    merged = dict(one)
    for key, value in other.items():
        known = merged.setdefault(key, value)
        if known == value or key in ("config", "generation_config", "first"):
            continue
        if isinstance(known, dict) and isinstance(value, dict):
            merged[key] = _union(known, value)
        elif isinstance(known, list) and isinstance(value, list):
            merged[key] = list(dict.fromkeys((*known, *value)))
    return merged
