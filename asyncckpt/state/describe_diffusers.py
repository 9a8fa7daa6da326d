"""What diffusers would write for a model, or for its LoRA."""

from __future__ import annotations

import json
from typing import Any

from asyncckpt.errors import format_truncated
from asyncckpt.format.description import Adapter, Description
from asyncckpt.state.describe_hub import BATCH_STATISTICS, Named, active_adapters
from asyncckpt.state.describe_original import class_of


def diffusers_model(model: Any, named: Named) -> Description:
    if getattr(model, "peft_config", None):
        return Description(
            obstacle="it is a diffusers model with adapters", actual=_lora(model, named)
        )
    config = json.loads(model.to_json_string())
    config["_class_name"] = class_of(model).__name__
    kept = sorted(getattr(model, "_keep_in_fp32_modules", None) or ())
    return Description(
        library="diffusers", config=config, float32={"bfloat16": kept, "float16": kept}
    )


def _lora(model: Any, named: Named) -> Description:
    active = active_adapters(model)
    if len(active) != 1:
        return Description(obstacle=f"it had {len(active)} active adapters, not one")
    name = active[0]
    config = model.peft_config[name].to_dict()
    config.pop("runtime_config", None)
    if (kind := config["peft_type"]) != "LORA":
        kind = getattr(kind, "value", kind)
        return Description(obstacle=f"its adapter is a {kind}, and not a LoRA")
    base = {key: param for key, param in named.items() if ".lora_" not in key}
    copies = f".modules_to_save.{name}."
    if trained := [k for k, p in base.items() if p.live.requires_grad or copies in k]:
        return Description(
            obstacle=f"it also trained {format_truncated(trained, 3)}, which a LoRA "
            "file of diffusers cannot hold"
        )
    warnings = []
    if any(key.endswith(BATCH_STATISTICS) for key in base):
        warnings.append("Left out batch norm's statistics, as diffusers does.")
    # load_lora_weights finds a model's part of the file by its name in the pipeline.
    bases = {cls.__name__ for cls in type(model).__mro__}
    prefix = "unet." if "UNet2DConditionLoadersMixin" in bases else "transformer."
    others = [other for other in model.peft_config if other != name]
    adapter = Adapter(name, config, prefix, others=others)
    return Description("diffusers", adapter=adapter, warnings=warnings)
