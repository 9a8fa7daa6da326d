"""What ``save_pretrained`` would write in transformers and PEFT."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from asyncckpt.errors import format_truncated
from asyncckpt.format.description import FUSED, Adapter, Description, Original
from asyncckpt.state.describe_original import class_of, original_format, unsharded
from asyncckpt.strategies.layout import Param

Named = Mapping[str, Param]  # by each name that it has in the state_dict
BATCH_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")


def settings(model: Any) -> dict[str, Any]:
    """Whatever a description depends on, besides the weights' names."""
    adapters = getattr(model, "peft_config", None) or {}
    return {
        "config": getattr(model, "config", None),
        "generation": getattr(model, "generation_config", None),
        "tied": getattr(model, "all_tied_weights_keys", None),
        "omitted": getattr(model, "_keys_to_ignore_on_save", None),
        "active": adapters and active_adapters(model),
        **{f"adapter {name}": config for name, config in adapters.items()},
    }


def transformers_model(model: Any, named: Named) -> Description:
    config = json.loads(model.config.to_json_string())
    config["architectures"] = [class_of(model).__name__]
    config.pop("transformers_weights", None)  # names the file that it was loaded from
    generation = None
    if model.can_generate() and getattr(model, "generation_config", None):
        generation = model.generation_config.to_diff_dict()
        generation.pop("compile_config", None)
    always = sorted(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    in_half = sorted(getattr(model, "_keep_in_fp32_modules", None) or ())
    renamed, warnings, obstacle = _hub_names(model, named)
    if "auto_map" in config or getattr(model, "_auto_class", None):
        warnings.append("The model has code of its own. Copy its .py files there too.")
    tied = dict(getattr(model, "all_tied_weights_keys", None) or {})
    omitted = sorted(getattr(model, "_keys_to_ignore_on_save", None) or ())
    shapes = {
        name: tuple(param.shape)
        for name, param in named.items()
        if name not in omitted and named.get(tied.get(name, "")) is not param
    }
    original = original_format(model, shapes, renamed)
    if any(getattr(module, "_is_autoep_layer", False) for module in model.modules()):
        obstacle = "DeepSpeed's AutoEP gave its experts other names than its config has"
        original = Original(obstacle=obstacle)
    return Description(
        library="transformers",
        config=config,
        generation_config=generation,
        tied=tied,
        omitted=omitted,
        renamed=renamed,
        float32={"bfloat16": always, "float16": always + in_half},
        warnings=warnings,
        obstacle=obstacle,
        original=original,
    )


def peft_model(model: Any, named: Named) -> Description:
    active = active_adapters(model)
    if len(active) != 1:
        return Description(obstacle=f"it had {len(active)} active adapters, not one")
    name, is_wrapper = active[0], hasattr(model, "get_base_model")
    base = model.get_base_model() if is_wrapper else model
    config = model.peft_config[name].to_dict()
    config.pop("runtime_config", None)
    config["inference_mode"] = True
    if not config.get("base_model_name_or_path"):
        config["base_model_name_or_path"] = vars(base).get("name_or_path") or None
    if config.get("task_type") is None:
        config["auto_mapping"] = {
            "base_model_class": class_of(base).__name__,
            "parent_library": class_of(base).__module__,
        }
    rows = _resized_vocabulary(base, config["base_model_name_or_path"])
    also = [  # whatever may no longer be as the base model's own files have it
        key
        for key, param in named.items()
        if (param.live.requires_grad and ".lora_" not in key)
        or param.shape[:1] == (rows,)
        or key.endswith(BATCH_STATISTICS)
    ]
    others = [other for other in model.peft_config if other != name]
    prefix = "" if is_wrapper else "base_model.model."
    without = [key for key in named if _is_tied_tokens(model, key)]
    adapter = Adapter(name, config, prefix, also, others, without)
    return Description("peft", adapter=adapter)


def _is_tied_tokens(model: Any, key: str) -> bool:
    layer, found, _ = key.partition(".trainable_tokens_delta.")
    return bool(found and getattr(model.get_submodule(layer), "tied_adapter", None))


def active_adapters(model: Any) -> list[str]:
    active = getattr(model, "active_adapters", ())
    return list(active() if callable(active) else active)


def _resized_vocabulary(base: Any, origin: str | None) -> int | None:
    """Return the vocabulary's size, if it differs from that in the original config."""
    if not origin or not hasattr(getattr(base, "config", None), "get_text_config"):
        return None
    from huggingface_hub import try_to_load_from_cache

    size: int | None = getattr(base.config.get_text_config(), "vocab_size", None)
    with suppress(OSError, ValueError, TypeError):
        path: Any = os.path.join(origin, "config.json")
        if not os.path.isfile(path):
            path = try_to_load_from_cache(origin, "config.json")  # never the network
        with open(path, encoding="utf-8") as file:
            config = json.load(file)
        if (config.get("text_config") or config).get("vocab_size") == size:
            return None
        return size
    return None


def _hub_names(model: Any, named: Named) -> tuple[dict[str, str], list[str], str]:
    """Return the renames to the Hub's names, any warnings, and any obstacle.

    transformers 5 renames and fuses weights as it loads them. It also takes its own
    names, so fused ones are left as they are, provided that a load would leave them.
    """
    try:
        loading = import_module("transformers.core_model_loading")
    except ImportError:
        return {}, [], ""
    steps, renamed, warnings = _conversions(model), {}, [FUSED]
    converters = (s for s in steps if isinstance(s, loading.WeightConverter))
    undo = [converter.reverse_transform() for converter in converters]
    if not any(step.rename_source_key(name)[1] for step in undo for name in named):
        reverted = _reverted(model, named, loading)
        if not _misloaded(model, named, reverted, steps, loading):
            renamed, warnings = reverted, []
    # A load builds the model anew, and then finds the conversions that FSDP hides.
    steps = _conversions(unsharded(model))
    if wrong := _misloaded(model, named, renamed, steps, loading):
        return (
            {},
            [],
            f"from_pretrained would convert {format_truncated(wrong, 3)} a second time",
        )
    return renamed, warnings, ""


def _misloaded(
    model: Any, named: Named, renamed: Mapping[str, str], steps: Any, loading: Any
) -> list[str]:
    """Return the weights that a load would change or misplace, if written so."""
    renamings = [s for s in steps if isinstance(s, loading.WeightRenaming)]
    converters = [s for s in steps if isinstance(s, loading.WeightConverter)]
    # These look at the shape, and so do nothing to a weight that is converted already.
    harmless = {
        pattern
        for converter in converters
        if all(getattr(op, "check_dims", False) for op in converter.operations)
        for pattern in converter.source_patterns
    }

    def loads_as(written: str, name: str) -> bool:
        found, pattern = loading.rename_source_key(
            written, renamings, converters, model.base_model_prefix, named
        )
        if found not in named:
            return written == name
        return found == name and (pattern is None or pattern in harmless)

    return [name for name in named if not loads_as(renamed.get(name, name), name)]


def _conversions(model: Any, **options: bool) -> Any:
    mapping = import_module("transformers.conversion_mapping")
    return mapping.get_model_conversion_mapping(model, **options)


def _reverted(model: Any, named: Named, loading: Any) -> dict[str, str]:
    steps = getattr(model, "_weight_conversions", None)
    if steps is None:
        steps = [
            step
            for step in _conversions(model, add_legacy=False)
            if type(step).__name__ != "PrefixChange"
        ]
    undo = [
        step.reverse_transform()
        for step in reversed(steps)
        if isinstance(step, loading.WeightRenaming)
    ]
    pairs = ((name, loading.rename_source_key(name, undo, [])[0]) for name in named)
    return {name: written for name, written in pairs if written != name}
