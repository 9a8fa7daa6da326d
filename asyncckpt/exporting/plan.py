"""Which files an export has, and what goes into each. Pure.

No file name comes from the manifest, which is not trusted.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from math import prod
from typing import Any

import msgspec
from huggingface_hub import split_state_dict_into_shards_factory
from msgspec import Struct

from asyncckpt.errors import (
    DamagedCheckpointError,
    MismatchError,
    UnsupportedStateError,
    UsageError,
    format_truncated,
)
from asyncckpt.exporting.adapter import adapter_names, adapter_obstacle
from asyncckpt.format import shards, values
from asyncckpt.format.description import Description
from asyncckpt.format.dtypes import EXPORT_NAME, ITEMSIZE, is_float
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import TensorInfo

_STEMS = {"peft": "adapter_model", "diffusers": "diffusion_pytorch_model"}
_BY_HAND = "Load the checkpoint into the model, and call save_pretrained."


@dataclass(frozen=True)
class ExportedTensor:
    """A stored tensor, under the name and in the dtype that the export gives it."""

    name: str
    dtype: str
    tensor: TensorInfo

    @property
    def nbytes(self) -> int:
        return prod(self.tensor.shape) * ITEMSIZE[self.dtype]


@dataclass(frozen=True)
class ExportedFile:
    """``head``, followed by the entries' bytes."""

    name: str
    head: bytes
    entries: tuple[ExportedTensor, ...] = ()

    @property
    def size(self) -> int:
        return len(self.head) + sum(entry.nbytes for entry in self.entries)


@dataclass(frozen=True)
class ExportPlan:
    files: list[ExportedFile]  # the last one makes the export complete
    replaces: str  # a pattern for every file that a load could take for part of it
    warnings: list[str]


class _Named(Struct):
    name: str


class _Extras(Struct):
    """What modules add to a ``state_dict``: by the module's prefix, then by key."""

    value: dict[str, dict[str, Any]]
    tensors: list[_Named] = []


def plan_export(
    saved: Saved, model: str, dtype: str | None, max_shard_bytes: int
) -> ExportPlan:
    description = _description(saved, model)
    tensors, left_out = _state_dict(saved, model)
    warnings = list(description.warnings)
    if adapter := description.adapter:
        names = adapter_names(adapter, tensors)
        max_shard_bytes = 1 << 63  # PEFT reads a single file
        if adapter.others:
            warnings.append(
                f"Left out the inactive adapters {format_truncated(adapter.others)}."
            )
    else:
        names = _model_names(description, tensors)
        if left_out:
            warnings.append(
                f"Left out what is not a tensor: {format_truncated(left_out)}."
            )
        if dtype and (description.config or {}).get("quantization_config"):
            raise UsageError(f"{model} is quantized. Export it without a dtype.")
    entries = [
        ExportedTensor(
            written, _dtype(name, tensors[name], dtype, description), tensors[name]
        )
        for written, name in names.items()
    ]
    _check(saved, model, entries)
    stem = _STEMS.get(description.library, "model")
    weights = _weight_files(entries, stem, max_shard_bytes)
    configs = _config_files(description, entries, dtype)
    replaces = [rf"{stem}(-\d+-of-\d+)?\.safetensors(\.index\.json)?"]
    if description.config is not None:
        replaces.append(r"(generation_)?config\.json")
    if description.library in ("transformers", "peft"):
        # from_pretrained puts an adapter that it finds on top of the model.
        replaces.append(r"adapter_config\.json|adapter_model\.safetensors")
    return ExportPlan(
        [*weights[:-1], *configs, weights[-1]], "|".join(replaces), warnings
    )


def _description(saved: Saved, model: str) -> Description:
    components = saved.manifest.components
    models = [name for name, found in components.items() if found.kind == "model"]
    if model not in models:
        hint = (
            f"Choose from {format_truncated(map(repr, models))}."
            if models
            else "It has none."
        )
        raise UsageError(f"The checkpoint has no model {model!r}. {hint}")
    try:
        description = msgspec.convert(components[model].export, Description)
    except msgspec.ValidationError as error:
        raise DamagedCheckpointError(
            f"the description of {model} is malformed: {error}"
        ) from None
    adapter = description.adapter
    if obstacle := description.obstacle or (adapter and adapter_obstacle(adapter)):
        raise UnsupportedStateError(f"Cannot export {model}: {obstacle}. {_BY_HAND}")
    return description


def _state_dict(saved: Saved, model: str) -> tuple[dict[str, TensorInfo], list[str]]:
    """The model's tensors by their keys, and the keys that hold something else."""
    start = f"{model}/"
    tensors = {
        name.removeprefix(start): tensor
        for name, tensor in saved.tensors.items()
        if name.startswith(start) and tensor.kind in ("weight", "buffer")
    }
    others = []
    if packed := saved.index(0).values.get(model):
        extras = values.parse(packed, _Extras)
        found = {
            number: saved.tensors.get(named.name)
            for number, named in enumerate(extras.tensors)
        }
        for prefix, entries in extras.value.items():
            for key, node in entries.items():
                match node:
                    case {"$": "tensor", "v": int(at)} if tensor := found.get(at):
                        tensors[prefix + key] = tensor
                    case _:
                        others.append(prefix + key)
    return tensors, others


def _model_names(
    description: Description, tensors: dict[str, TensorInfo]
) -> dict[str, str]:
    """Map exported names to stored ones, without the names that a load ties again."""
    omitted = set(description.omitted)
    return {
        description.renamed.get(name, name): name
        for name, tensor in tensors.items()
        if name not in omitted
        and tensors.get(description.tied.get(name, "")) is not tensor
    }


def _dtype(
    name: str, tensor: TensorInfo, asked: str | None, description: Description
) -> str:
    own = tensor.used_as or tensor.dtype
    if asked is None or not is_float(own) or tensor.kind not in ("weight", "buffer"):
        return own
    kept = any(part in name for part in description.float32.get(asked, ()))
    return "float32" if kept else asked


def _check(saved: Saved, model: str, entries: list[ExportedTensor]) -> None:
    manifest = saved.manifest
    if not entries:
        raise UsageError(f"{model} has no weights to export.")
    if apart := [e.name for e in entries if saved.is_bound_to_ranks(e.tensor)]:
        raise MismatchError(
            f"Cannot export {model}: its {manifest.world_size} ranks each stored their "
            f"own {format_truncated(apart, 3)}, and they differ, so there is no one "
            "model."
        )
    for entry in entries:
        code, shape = EXPORT_NAME.get(entry.dtype), entry.tensor.shape
        # A pair of 4-bit values needs a dimension to lie along.
        if not code or (code == "F4" and not shape) or entry.name == "__metadata__":
            raise UnsupportedStateError(
                f"Cannot export {model}: safetensors cannot hold {entry.name} "
                f"({entry.dtype}, of shape {list(shape)}). Get it with Checkpoint.read."
            )
        if entry.tensor.nbytes > manifest.nbytes:
            raise DamagedCheckpointError(
                f"{entry.tensor.name} is larger than all that it holds"
            )


def _weight_files(
    entries: list[ExportedTensor], stem: str, max_shard_bytes: int
) -> list[ExportedFile]:
    by_name = {entry.name: entry for entry in entries}
    split = split_state_dict_into_shards_factory(
        by_name,
        get_storage_size=lambda entry: entry.nbytes,
        filename_pattern=f"{stem}{{suffix}}.safetensors",
        max_shard_size=max_shard_bytes,
    )
    files = []
    for name, keys in split.filename_to_tensors.items():
        # Widest first: safetensors allows no padding, and each tensor must be aligned.
        held = sorted(map(by_name.__getitem__, keys), key=lambda e: -ITEMSIZE[e.dtype])
        listed = ((e.name, e.dtype, e.tensor.shape) for e in held)
        files.append(
            ExportedFile(name, shards.header(listed, EXPORT_NAME), tuple(held))
        )
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files.append(_json_file(f"{stem}.safetensors.index.json", index))
    return files


def _config_files(
    description: Description, entries: list[ExportedTensor], dtype: str | None
) -> list[ExportedFile]:
    if description.adapter:
        return [_json_file("adapter_config.json", description.adapter.config)]
    if (config := description.config) is None:
        return []
    floats = (entry.dtype for entry in entries if is_float(entry.dtype))
    if description.library == "transformers" and (main := dtype or next(floats, None)):
        config = _with_dtype({**config, "dtype": main}, main)
    files = [_json_file("config.json", config)]
    if description.generation_config is not None:
        files.append(
            _json_file("generation_config.json", description.generation_config)
        )
    return files


def _with_dtype(config: dict[str, Any], dtype: str, depth: int = 0) -> dict[str, Any]:
    """Set ``dtype`` in the config and those nested in it, for ``from_pretrained``."""
    changed = dict(config)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype") and value is not None:
            changed[key] = dtype
        elif isinstance(value, dict) and "model_type" in value and depth < 8:
            changed[key] = _with_dtype(value, dtype, depth + 1)
    return changed


def _json_file(name: str, value: object) -> ExportedFile:
    return ExportedFile(name, (json.dumps(value, indent=2) + "\n").encode())
