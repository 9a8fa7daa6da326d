"""What a manifest records of a model for `export`."""

from __future__ import annotations

from typing import Any

from msgspec import Struct


class Adapter(Struct, frozen=True, omit_defaults=True):
    """A PEFT model's active adapter."""

    name: str
    config: dict[str, Any]
    prefix: str = ""  # what PEFT's file has before the model's own names
    also: list[str] = []  # weights of the base model that were trained or resized
    others: list[str] = []  # the adapters that were not active
    without: list[str] = []  # names of its weights that PEFT ties again at a load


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
