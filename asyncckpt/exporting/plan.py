"""Which files an export has, and what goes into each. Pure.

No file name comes from the manifest, which is not trusted.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from huggingface_hub import split_state_dict_into_shards_factory

from asyncckpt.errors import (
    DamagedCheckpointError,
    MismatchError,
    UnsupportedStateError,
    UsageError,
    format_truncated,
)
from asyncckpt.exporting.adapter import adapter_names, adapter_obstacle
from asyncckpt.exporting.model import StoredModel, refusal
from asyncckpt.exporting.original import original_of, original_steps
from asyncckpt.format import shards
from asyncckpt.format.conversion import Step, Weight, shape_of, weights_in
from asyncckpt.format.description import FUSED, Description
from asyncckpt.format.dtypes import EXPORT_NAME, ITEMSIZE, is_float
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import Shape

_STEMS = {"peft": "adapter_model", "diffusers": "diffusion_pytorch_model"}
_LORA_FILE = "pytorch_lora_weights.safetensors"


@dataclass(frozen=True)
class ExportedTensor:
    """A tensor of the export, which ``step`` makes of the stored ``sources``."""

    name: str
    dtype: str
    shape: Shape
    step: Step
    sources: dict[str, TensorInfo]

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]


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


@dataclass(frozen=True)
class ExportOptions:
    dtype: str | None
    max_shard_bytes: int
    original_format: bool


def plan_export(saved: Saved, model: StoredModel, options: ExportOptions) -> ExportPlan:
    description, dtype = model.description, options.dtype
    warnings, max_shard_bytes = list(description.warnings), options.max_shard_bytes
    if adapter := description.adapter:
        if obstacle := description.obstacle or adapter_obstacle(adapter):
            raise refusal(model.name, obstacle)
        steps = _whole(model, adapter_names(adapter, model.tensors).items())
        max_shard_bytes = 1 << 63  # PEFT reads a single file
        if adapter.others:
            warnings.append(
                f"Left out the inactive adapters {format_truncated(adapter.others)}."
            )
    else:
        steps = _model_steps(saved, model, options.original_format)
        if options.original_format:
            warnings = [warning for warning in warnings if warning != FUSED]
        elif FUSED in warnings and description.original:
            warnings[warnings.index(FUSED)] += " Or pass original_format=True."
        if model.left_out:
            warnings.append(
                f"Left out what is not a tensor: {format_truncated(model.left_out)}."
            )
        if dtype and (description.config or {}).get("quantization_config"):
            raise UsageError(f"{model.name} is quantized. Export it without a dtype.")
    entries = [_entry(model, name, step, dtype) for name, step in steps]
    _check(saved, model.name, entries)
    if adapter and description.library == "diffusers":
        config = {adapter.prefix + key: value for key, value in adapter.config.items()}
        metadata = {"lora_adapter_metadata": json.dumps(config, indent=2)}
        file = _weight_file(_LORA_FILE, entries, metadata)
        return ExportPlan([file], re.escape(_LORA_FILE), warnings)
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


def _model_steps(
    saved: Saved, model: StoredModel, original_format: bool
) -> list[tuple[str, Step]]:
    description, tensors = model.description, model.tensors
    omitted = set(description.omitted)
    kept = {  # without the names that a load ties again
        name: None
        for name, tensor in tensors.items()
        if name not in omitted
        and tensors.get(description.tied.get(name, "")) is not tensor
    }
    if original_format:
        return original_steps(model, original_of(model, saved.manifest), kept)
    if description.obstacle:
        if description.original and not description.original.obstacle:
            raise UnsupportedStateError(
                f"Cannot export {model.name}: {description.obstacle}. Pass "
                "original_format=True (--original-format)."
            )
        raise refusal(model.name, description.obstacle)
    return _whole(model, ((description.renamed.get(name, name), name) for name in kept))


def _whole(
    model: StoredModel, names: Iterable[tuple[str, str]]
) -> list[tuple[str, Step]]:
    return [(new, Weight(name, model.tensors[name].shape)) for new, name in names]


def _entry(
    model: StoredModel, name: str, step: Step, asked: str | None
) -> ExportedTensor:
    sources = {weight.name: model.tensors[weight.name] for weight in weights_in(step)}
    dtypes = {_dtype(*source, asked, model.description) for source in sources.items()}
    if len(dtypes) > 1:
        if not all(map(is_float, dtypes)):
            raise refusal(model.name, f"{name} joins weights of {sorted(dtypes)}")
        dtypes = {"float64" if "float64" in dtypes else "float32"}  # as torch.cat does
    return ExportedTensor(name, dtypes.pop(), shape_of(step), step, sources)


def _dtype(
    name: str, tensor: TensorInfo, asked: str | None, description: Description
) -> str:
    own = tensor.used_as or tensor.dtype
    if asked is None or not is_float(own) or tensor.kind not in ("weight", "buffer"):
        return own
    kept = any(part in name for part in description.float32.get(asked, ()))
    return "float32" if kept else asked


def _check(saved: Saved, model: str, entries: list[ExportedTensor]) -> None:
    if not entries:
        raise UsageError(f"{model} has no weights to export.")
    if twice := [
        n for n, count in Counter(e.name for e in entries).items() if count > 1
    ]:
        raise refusal(
            model, f"two weights would be called {format_truncated(twice, 3)}"
        )
    check_tensors(
        saved, model, [(e.name, t) for e in entries for t in e.sources.values()]
    )
    for entry in entries:
        code, shape = EXPORT_NAME.get(entry.dtype), entry.shape
        # A pair of 4-bit values needs a dimension to lie along.
        if not code or (code == "F4" and not shape) or entry.name == "__metadata__":
            raise UnsupportedStateError(
                f"Cannot export {model}: safetensors cannot hold {entry.name} "
                f"({entry.dtype}, of shape {list(shape)}). Get it with Checkpoint.read."
            )


def check_tensors(
    saved: Saved, model: str, named: list[tuple[str, TensorInfo]]
) -> None:
    """Refuse stored tensors that cannot be read whole."""
    manifest = saved.manifest
    if inner := {name: None for name, tensor in named if tensor.inner}:
        raise refusal(
            model,
            f"{format_truncated(inner, 3)} belongs to a tensor subclass or a sparse "
            "tensor, which safetensors cannot hold",
        )
    if apart := {name: None for name, t in named if saved.is_bound_to_ranks(t)}:
        raise MismatchError(
            f"Cannot export {model}: its {manifest.world_size} ranks each stored their "
            f"own {format_truncated(apart, 3)}, and they differ, so there is no one "
            "model."
        )
    for _, tensor in named:
        if tensor.nbytes > manifest.nbytes:
            raise DamagedCheckpointError(
                f"{tensor.name} is larger than all that it holds"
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
    files = [
        _weight_file(name, [by_name[key] for key in keys])
        for name, keys in split.filename_to_tensors.items()
    ]
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        files.append(_json_file(f"{stem}.safetensors.index.json", index))
    return files


def _weight_file(
    name: str, entries: list[ExportedTensor], metadata: dict[str, str] | None = None
) -> ExportedFile:
    # Widest first: safetensors allows no padding, and each tensor must be aligned.
    held = sorted(entries, key=lambda entry: -ITEMSIZE[entry.dtype])
    head = shards.header(((e.name, e.dtype, e.shape) for e in held), EXPORT_NAME)
    if metadata:
        table = json.loads(head[8:])
        table["__metadata__"] |= metadata
        text = json.dumps(table).encode()
        length = shards.page_ceiling(8 + len(text)) - 8
        head = length.to_bytes(8, "little") + text.ljust(length)
    return ExportedFile(name, head, tuple(held))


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
