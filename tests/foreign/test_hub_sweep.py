"""Every architecture that has conversions in transformers, against its own load."""

import re
import warnings
from collections import defaultdict
from contextlib import suppress

import pytest
import torch
import transformers
from torch.nn import Module
from transformers import conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from asyncckpt import CheckpointError
from tests.foreign.hub_models import emptied, everything, load

MOST_WEIGHTS = 40_000_000
SIZES = {
    ("hidden_size", "d_model", "embed_dim", "n_embd", "projection_dim"): 32,
    ("intermediate_size", "moe_intermediate_size", "encoder_ffn_dim", "ffn_dim"): 24,
    ("decoder_ffn_dim", "shared_expert_intermediate_size", "mlp_dim"): 24,
    ("num_attention_heads", "num_key_value_heads", "num_heads", "n_head"): 2,
    ("encoder_attention_heads", "decoder_attention_heads", "num_experts_per_tok"): 2,
    ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"): 12,
    ("q_lora_rank", "kv_lora_rank", "out_hidden_size"): 16,
    ("vocab_size", "vocab_size_per_layer_input"): 300,
}
LAYERS = ("num_hidden_layers", "depth", "encoder_layers", "decoder_layers")
WIDTH = re.compile(r".*(_size|_dim|_channels?|_filters|_rank)")
UNSET = {
    "head_dim": 16,
    "vocab_size": 300,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
}


def shrink(config, layers, is_rough):
    """``is_rough`` cuts whatever sounds like a width, and fills in what is unset."""
    for name, value in list(vars(config).items()):
        size = next((size for names, size in SIZES.items() if name in names), None)
        size = layers if name in LAYERS else size
        if is_rough and not size and WIDTH.fullmatch(name):
            size = 2 if "patch" in name else 32
        with suppress(Exception):
            if isinstance(value, transformers.PreTrainedConfig):
                shrink(value, layers, is_rough)
            elif is_rough and value is None and name in UNSET:
                setattr(config, name, UNSET[name])
            elif size and type(value) is int and value > size:
                setattr(config, name, size)
                for key, each in vars(config).items() if name == LAYERS[0] else ():
                    if isinstance(each, list) and len(each) == value:
                        vars(config)[key] = each[:size]
            elif name.endswith(("_token_id", "padding_idx")) and value > 299:
                setattr(config, name, 1)
    return config


def classes():
    """Yield those with conversions of their own, and a few for each such model type."""
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")
    ruled = conversion_mapping._checkpoint_conversion_mapping_cache
    names = defaultdict(dict)
    for table, by_type in vars(modeling_auto).items():
        for kind, name in by_type.items() if table.endswith("_NAMES") else ():
            if not table.startswith("CONFIG"):
                names[kind][name if isinstance(name, str) else name[0]] = None
    for kind, found in sorted(names.items()):
        for number, name in enumerate(found):
            with suppress(Exception):
                inner = CONFIG_MAPPING[kind].sub_configs.values()
                kinds = {kind, *(getattr(each, "model_type", "") for each in inner)}
                is_chosen = name in ruled or (number < 2 and kinds & ruled.keys())
                if is_chosen and issubclass(cls := getattr(transformers, name), Module):
                    yield cls


def published(cls, folder):
    """Return the model as ``from_pretrained`` loads it, or None if that fails."""
    for how in ((4, False), (4, True), (None, False), (None, True), None):
        with suppress(Exception):
            config = shrink(cls.config_class(), *how) if how else cls.config_class()
            config = config.from_dict(config.to_dict())
            with torch.device("meta"):
                model = cls(config)
            if sum(t.numel() for t in everything(model).values()) > MOST_WEIGHTS:
                continue
            model = cls(config)
            for weight in model.parameters():
                weight.data.copy_(torch.rand(weight.shape))
            model.save_pretrained(folder)
            theirs, report = cls.from_pretrained(folder, output_loading_info=True)
            if not any(report.values()):
                return theirs
    return None


def outcome(theirs, path):
    with torch.device("meta"):
        ours = type(theirs)(theirs.config)
    try:
        load(emptied(ours), path)
    except CheckpointError as error:
        return "refused", str(error)[:300]
    held = everything(ours)
    unequal = [k for k, t in everything(theirs).items() if not torch.equal(t, held[k])]
    return "wrong" if unequal else "equal", unequal[:3]


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_no_architecture_is_loaded_wrongly(tmp_path):
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    found = defaultdict(dict)
    for cls in dict.fromkeys(classes()):
        for file in tmp_path.glob("hub/*"):
            file.unlink()
        if (theirs := published(cls, tmp_path / "hub")) is None:
            found["not built"][cls.__name__] = None
            continue
        torch.save(theirs.state_dict(), tmp_path / "memory.pt")
        for path in ("hub", "memory.pt"):
            kind, detail = outcome(theirs, tmp_path / path)
            found[kind][cls.__name__, path] = detail
    print({kind: len(each) for kind, each in found.items()})
    print("not built:", *found["not built"])
    for name, detail in (found["refused"] | found["wrong"]).items():
        print(name, detail)
    assert not found["wrong"]
    assert len(found["equal"]) > 20 * len(found["refused"]) + 200
