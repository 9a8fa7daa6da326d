"""Which weights make up a PEFT adapter, and what PEFT's file calls them."""

from __future__ import annotations

from collections.abc import Collection

from asyncckpt.format.description import Adapter

# For these, PEFT's file holds the adapter's weights as they are. Others compute theirs.
_PLAIN = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "LN_TUNING")
_PROMPTS = ("PROMPT_TUNING", "PREFIX_TUNING")
# The prefixes of the dicts in which a layer holds its weights by adapter.
_HOLDERS = (
    "lora_",
    "ia3_",
    "hada_",
    "lokr_",
    "oft_",
    "ln_tuning_",
    "trainable_tokens_",
)


def adapter_obstacle(adapter: Adapter) -> str:
    kind, config = adapter.config.get("peft_type"), adapter.config
    if kind not in (*_PLAIN, *_PROMPTS):
        return f"asyncckpt does not know how PEFT stores a {kind} adapter"
    if config.get("prefix_projection") or (
        kind == "ADALORA" and config.get("rank_pattern")
    ):
        return f"PEFT computes the file of this {kind} adapter from the live model"
    return ""


def adapter_names(adapter: Adapter, names: Collection[str]) -> dict[str, str]:
    """Map each name in the adapter's file to the weight's name in the model."""
    chosen, also = {}, set(adapter.also)
    is_prompt = adapter.config.get("peft_type") in _PROMPTS
    for name in names:
        if name in adapter.without:
            continue
        if name == f"prompt_encoder.{adapter.name}.embedding.weight":
            chosen["prompt_embeddings"] = name
        elif name == "prompt_embeddings" and name in also:  # as PEFT's own file has it
            chosen[name] = name
        elif written := _without_adapter(name, adapter.name):
            chosen[adapter.prefix + written] = name
        elif name in also and not is_prompt and _is_base(name, adapter):
            chosen.setdefault(adapter.prefix + name, name)
    return chosen


def _is_base(name: str, adapter: Adapter) -> bool:
    return not any(_without_adapter(name, other) for other in adapter.others)


def _without_adapter(name: str, adapter: str) -> str | None:
    """Remove the adapter's name from one of its weights' names. Else return None."""
    module, copied, rest = name.partition(f".modules_to_save.{adapter}.")
    if copied:
        return f"{module}.{rest}"
    parts = name.split(".")
    for at in range(len(parts) - 1, 0, -1):
        holder = parts[at - 1]
        if parts[at] != adapter or not holder.startswith(_HOLDERS):
            continue
        if holder == "trainable_tokens_original":
            return None
        rest_of = [] if holder == "lora_magnitude_vector" else parts[at + 1 :]
        return ".".join(parts[:at] + rest_of)
    return None
