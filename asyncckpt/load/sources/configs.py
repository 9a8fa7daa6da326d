"""The configs that ``save_pretrained`` writes, as a description for an export."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import Any

import msgspec

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.description import Adapter, Description, Original
from asyncckpt.format.limits import MAX_METADATA_BYTES
from asyncckpt.load.sources.files import Files

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_GENERATION_CONFIG = "generation_config.json"
_MAX_DEPTH = 32


def describe(files: Files, keys: Collection[str], is_adapter: bool) -> dict[str, Any]:
    """Describe weights that keep their names. A bad config hinders only an export."""
    try:
        description = _adapter(files, keys) if is_adapter else _model(files)
    except DamagedCheckpointError as error:
        description = Description(obstacle=str(error))
    described: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(description))
    return described


def read_config(files: Files, name: str) -> dict[str, Any] | None:
    if not files.has_file(name):
        return None
    data = files.read(name, MAX_METADATA_BYTES)
    try:
        # transformers 4 wrote a bare `Infinity`. This is how transformers 5 writes it.
        config = json.loads(data, parse_constant=lambda text: {"__float__": text})
        msgspec.json.encode(config)
    except (ValueError, OverflowError, RecursionError) as error:
        raise DamagedCheckpointError(
            f"{files.path(name)} is malformed: {error}"
        ) from None
    if not isinstance(config, dict) or _is_deeper(config, _MAX_DEPTH):
        raise DamagedCheckpointError(f"{files.path(name)} is not a config")
    return config


def _is_deeper(value: Any, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return not depth or any(_is_deeper(item, depth - 1) for item in items)


def _adapter(files: Files, keys: Collection[str]) -> Description:
    config = read_config(files, ADAPTER_CONFIG)
    if config is None:
        return Description()
    return Description("peft", adapter=Adapter("default", config, also=list(keys)))


def _model(files: Files) -> Description:
    config = read_config(files, CONFIG)
    if config is None:
        return Description()
    if "_class_name" in config:
        return Description("diffusers", config)
    if "model_type" not in config:
        return Description(config=config)
    config.pop("transformers_weights", None)  # names the file that it was loaded from
    own_code = "The model has code of its own. Copy its .py files there too."
    return Description(
        "transformers",
        config,
        read_config(files, _GENERATION_CONFIG),
        warnings=[own_code] if "auto_map" in config else [],
        original=Original(),
    )
