"""Tiny random models for transformers' ``DistributedConfig``, and their whole state."""

from unittest import mock

import torch
import transformers
from torch.distributed import device_mesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from transformers.distributed import DistributedConfig

VOCAB = 32
_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "pad_token_id": None,
}


def save_qwen3_moe(folder, seed=0, **config):
    """Its first layer has four experts, and its second a dense MLP."""
    experts = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "mlp_only_layers": [1],
    }
    config = transformers.Qwen3MoeConfig(**_SIZES | experts | config)
    _save(config, folder, seed)


def save_phi3(folder, seed=0):
    """Its ``gate_up_proj`` packs two weights, which tensor parallelism cuts apart."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    _save(transformers.Phi3Config(**_SIZES | heads), folder, seed)


def _save(config, folder, seed):
    torch.manual_seed(seed)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def with_shared_groups(function, *args):
    """Call it, with all meshes using one process group for each set of ranks.

    Each gloo group has a polling thread, and a mesh never ends its groups. Those of a
    few dozen models would take all of the CPU.
    """
    new_group, groups = device_mesh.new_group, {}

    def shared(ranks, **options):
        if tuple(ranks) not in groups:
            groups[tuple(ranks)] = new_group(ranks, **options)
        return groups[tuple(ranks)]

    with mock.patch.object(device_mesh, "new_group", shared):
        return function(*args)


def from_pretrained(folder, **sizes):
    """The model, sharded by ``DistributedConfig(**sizes)``, or else whole."""
    transformers.logging.disable_progress_bar()
    sharding = {"distributed_config": DistributedConfig(**sizes)} if sizes else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **sharding)
    return model.train()


def reshard(model):
    """A forward pass with no backward leaves some of FSDP's weights gathered."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def whole(tensor):
    tensor = tensor.detach()
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).clone()


def whole_state(model, optimizer, gather=whole):
    """Weights, buffers and optimizer state by name. This is a collective."""
    reshard(model)
    state = {name: gather(value) for name, value in model.state_dict().items()}
    for name, param in model.named_parameters():
        for key, value in sorted(optimizer.state.get(param, {}).items()):
            state[f"{name}/{key}"] = gather(value)
    return state


def share_held(model, part=""):
    """The share of the weights with ``part`` in their name that this rank holds."""
    reshard(model)
    params = [param for name, param in model.named_parameters() if part in name]
    local = (p.to_local() if isinstance(p, DTensor) else p for p in params)
    return sum(p.numel() for p in local) / sum(p.numel() for p in params)
