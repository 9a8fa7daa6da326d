"""What PEFT's files call an adapter's weights, and what they leave out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from asyncckpt.errors import MismatchError, UnsupportedStateError, format_truncated
from asyncckpt.load.fitting.hub_models import PEFT_PREFIX, HubModel

_COPIES = "modules_to_save."
_PROMPT = "prompt_embeddings"
# PEFT computes these from the base weights, so they are stale once those are loaded.
_DERIVED = ("lora_magnitude_vector.", "ln_tuning_layers.")
_PLAIN_INITS = (True, False, None, "gaussian", "orthogonal", "eva")
_TOKENS = ("trainable_token_indices", "token_indices")
# These change what the same weights compute.
_SETTINGS = ("peft_type", "lora_alpha", "alpha", "use_rslora", "alpha_pattern")


def adapter_keys(found: HubModel) -> dict[str, list[str]]:
    """Return the live keys by their names in the active adapter's file."""
    keys: dict[str, list[str]] = {}
    for key, (adapter, holder) in found.adapter_keys.items():
        if adapter in found.active:
            for name in _file_names(found, key, adapter, holder):
                keys.setdefault(name, []).append(key)
    return keys


def _file_names(found: HubModel, key: str, adapter: str, holder: str) -> list[str]:
    rest = key[len(holder) + len(adapter) + 1 :]
    if holder == f"{found.outer}prompt_encoder.":
        # Encoders with more than an embedding save their output, and not their weights.
        alone = sum(of == (adapter, holder) for of in found.adapter_keys.values()) == 1
        return [_PROMPT] if alone and rest == "embedding.weight" else []
    start = holder.removeprefix(found.prefix).removesuffix(_COPIES)
    name = (start + rest).rstrip(".")
    return [name, start[:-1]] if holder.endswith(_DERIVED[0]) else [name]


def copies(found: HubModel) -> dict[str, list[str]]:
    """Return the keys of the trained copies of modules, by the originals' names."""
    keys: dict[str, list[str]] = {}
    for key, (adapter, holder) in found.adapter_keys.items():
        if holder.endswith(_COPIES):
            keys.setdefault(_file_names(found, key, adapter, holder)[0], []).append(key)
    return keys


def without_prefix(found: HubModel, key: str) -> str:
    """Return a saved key as the model inside the PEFT wrapper would call it."""
    if found.peft and key.startswith(found.prefix) and found.prefix != found.outer:
        return key[len(found.prefix) :]
    key = key[len(found.outer) :]
    return key.removeprefix(PEFT_PREFIX) if found.peft else key


def has_adapter(found: HubModel, keys: Collection[str]) -> bool:
    """Whether saved keys were written from a model with adapters."""
    if not found.peft:
        return False
    holders = {holder.split(".")[-2] for _, holder in found.adapter_keys.values()}
    starts = found.outer + PEFT_PREFIX, found.outer + _PROMPT
    return any(k.startswith(starts) or holders.intersection(k.split(".")) for k in keys)


def refuse_rival_adapters(found: HubModel, keys: Mapping[str, list[str]]) -> None:
    if any(len(live) > 1 for live in keys.values()):
        raise MismatchError(
            f"The file has one adapter, and {format_truncated(found.active)} are all "
            "active. Choose the one to load into with set_adapter. Nothing was changed."
        )


def refuse_changed_base(found: HubModel) -> None:
    """Refuse a base model's weights where PEFT has moved a part into the adapter."""
    for name, config in found.peft.peft_config.items():
        start = getattr(config, "init_lora_weights", None)
        causes = [f"init_lora_weights={start!r}"] * (start not in _PLAIN_INITS)
        causes += [key for key in _TOKENS if getattr(config, key, None)]
        if causes:
            raise UnsupportedStateError(
                f"The adapter {name} was made from the base weights, by {causes[0]}, "
                "so it does not fit others. Load the base model before you add the "
                "adapter."
            )


def left_out(found: HubModel, present: Collection[str]) -> set[str]:
    """Return what a file with only an adapter, or only the base model, lacks."""
    if not found.peft:
        return set()
    owned = found.adapter_keys
    trained = {k for k, (_, holder) in owned.items() if not holder.endswith(_COPIES)}
    if not any(key in present for key in trained):
        return {k for k in trained if not any(part in k for part in _DERIVED)}
    if _has_base(found, present):
        return set()
    loaded = {owned[key][0] for key in trained if key in present}
    return {
        key
        for key, param in found.params.items()
        if (owned[key][0] not in loaded if key in owned else not _trains(param))
    }


def _trains(param: Any) -> bool:
    return param.live.requires_grad and not param.frozen


def _has_base(found: HubModel, present: Collection[str]) -> bool:
    """An adapter's file may hold the base model's embeddings, biases and statistics."""
    embeddings = (m for m in found.modules.values() if isinstance(m, nn.Embedding))
    rows = {embedding.num_embeddings for embedding in embeddings}
    return any(
        len(param.shape) > 1 and param.shape[0] not in rows and not _trains(param)
        for key, param in found.params.items()
        if key in present and key not in found.adapter_keys
    )


def changed_settings(found: HubModel, saved: Mapping[str, Any]) -> list[str]:
    """List where the live adapter's config gives its weights another meaning."""
    return [
        f"{key} was {saved[key]!r}, and is {getattr(live, 'value', live)!r} here"
        for name in (found.active if found.peft else ())
        for key in _SETTINGS
        if (live := getattr(found.peft.peft_config[name], key, None)) is not None
        and saved.get(key) is not None
        and saved[key] != live
    ]
