"""Tiny real models, and checkpoints of them from a single process."""

import json
from pathlib import Path

import msgspec
import torch
from safetensors.torch import load_file

from asyncckpt import AsyncCheckpointer
from asyncckpt.format.manifest import decode_manifest, encode_manifest

TOKENS = torch.tensor([[3, 14, 15, 9, 26, 5]])


def saved(model, run, step=1, **options):
    with AsyncCheckpointer({"model": model}, run, **options) as checkpointer:
        return checkpointer.save(step).result()


def save(source, run):
    with AsyncCheckpointer(source, run) as checkpointer:
        return checkpointer.save(1).result()


def gpt2(**changes):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 53, "n_positions": 16, "n_embd": 12, "n_layer": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(n_head=2, **sizes | ids | changes)).eval()


def moe(kind="Qwen3Moe", experts=3, **changes):
    import transformers

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 54,
        "hidden_size": 16,
        "intermediate_size": 24,
        "moe_intermediate_size": 6,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "num_experts_per_tok": 2,
        "n_routed_experts" if "Deepseek" in kind else "num_local_experts": experts,
    }
    config = getattr(transformers, f"{kind}Config")(**sizes | changes)
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def scramble(model):
    """Move every trainable weight off its start, as training would."""
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad:
                param.add_(torch.randn_like(param), alpha=0.05)
    return model.eval()


def logits(model, **inputs):
    model.eval()
    with torch.no_grad():
        return model(input_ids=TOKENS, **inputs).logits


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def read_json(path):
    return json.loads(Path(path).read_text())


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_files(ours, theirs):
    """The same configs and tensors, however they are split into shards."""
    configs = [
        {path.name: read_json(path) for path in Path(folder).glob("*config.json")}
        for folder in (ours, theirs)
    ]
    assert configs[0] == configs[1]
    expected = tensors_in(theirs)
    assert expected
    torch.testing.assert_close(tensors_in(ours), expected, rtol=0, atol=0)


def change_description(checkpoint, change):
    def changed(manifest):
        model = manifest.components["model"]
        model = msgspec.structs.replace(model, export=change(model.export))
        return {"components": manifest.components | {"model": model}}

    rewrite_manifest(checkpoint, changed)


def rewrite_manifest(checkpoint, change):
    """Give a checkpoint the fields from ``change(manifest)``, under a valid hash."""
    path = Path(checkpoint.path, "manifest.json")
    manifest = decode_manifest(path.read_bytes())
    changed = msgspec.structs.replace(manifest, **change(manifest))
    path.write_bytes(encode_manifest(changed))


def flip_last_byte(checkpoint):
    shard = max(
        Path(checkpoint.path).glob("*.safetensors"), key=lambda p: p.stat().st_size
    )
    data = bytearray(shard.read_bytes())
    data[-1] ^= 1
    shard.write_bytes(data)
