"""A small DeepSeek-V3 in two pipeline stages, with FSDP2 and experts inside each."""

from __future__ import annotations

import os
from math import gcd
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

from benchmarks.job import GPT2_PARAMETERS, Job, fill_with_noise, local, share_cores
from benchmarks.spec import GIB, CannotRun, Spec

_STAGES = 2
_EXPERTS = 16


class StageJob(Job):
    """One rank's stage. Its modules keep their names in the whole model."""

    @property
    def source(self) -> Any:
        return {"model": self.model, "optimizer": self.optimizer}

    def step(self, tokens: Tensor | None = None) -> None:
        """Update with made-up gradients: a save does not see the schedule."""
        for param in self.model.parameters():
            param.grad = torch.empty_like(param)
        fill_with_noise(local(param.grad) for param in self.model.parameters())
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tensors(self) -> list[Tensor]:
        buffers = self.model.named_buffers()
        return super().tensors() + [b for n, b in buffers if n.endswith("_bias")]


def build_stage(spec: Spec, seed: int) -> StageJob:
    if spec.ranks % _STAGES:
        raise CannotRun(f"{spec.ranks} ranks do not make {_STAGES} equal stages")
    if spec.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if spec.device == "cuda" else "gloo")
    accelerator = Accelerator(cpu=spec.device == "cpu")
    share_cores(spec)
    rank, size = dist.get_rank(), spec.ranks // _STAGES
    with torch.device("meta"):
        model = DeepseekV3ForCausalLM(deepseek_config(spec.size))
    layers = _keep_stage(model, rank // size)
    if size > 1:
        _shard(model, layers, spec.device, size)
    model.to_empty(device=spec.device)
    torch.manual_seed(seed * spec.ranks + rank)  # Equal matrices would count as tied.
    fill_with_noise(map(local, model.parameters()))
    for buffer in model.buffers():
        buffer.zero_()
    by_mesh: dict[object, list[nn.Parameter]] = {}  # A fused step takes only one.
    for param in model.parameters():
        by_mesh.setdefault(getattr(param, "device_mesh", None), []).append(param)
    groups = [{"params": params} for params in by_mesh.values()]
    optimizer = torch.optim.AdamW(groups, lr=1e-4, fused=True)
    return StageJob(spec, accelerator, model, optimizer, model.config.vocab_size)


def deepseek_config(size: float | None) -> DeepseekV3Config:
    """About as deep and wide as GPT-2 of ``size`` GiB. The experts fill the rest."""
    parameters = size * GIB / 12 if size else GPT2_PARAMETERS
    heads = max(int(12 * (parameters / GPT2_PARAMETERS) ** (1 / 3)), 1)
    layers, width = -(-heads // _STAGES) * _STAGES, 64 * heads

    def config(inner: int) -> DeepseekV3Config:
        return DeepseekV3Config(
            vocab_size=8 * width,
            hidden_size=width,
            num_hidden_layers=layers,
            first_k_dense_replace=0,
            n_routed_experts=_EXPERTS,
            moe_intermediate_size=inner,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            q_lora_rank=width // 4,
            kv_lora_rank=width // 8,
            qk_nope_head_dim=32,
            qk_rope_head_dim=16,
            v_head_dim=32,
        )

    with torch.device("meta"):
        rest = parameters - DeepseekV3ForCausalLM(config(1)).num_parameters()
    each = layers * (_EXPERTS + 1) * 3 * width  # with the shared expert
    return config(1 + max(round(rest / each), 0))


def _keep_stage(model: Any, stage: int) -> list[Any]:
    """Take out the other stages' modules, and return the layers that are left."""
    body, kept = model.model, []
    for number, layer in enumerate(list(body.layers)):
        if number * _STAGES // len(body.layers) == stage:
            kept.append(layer)
        else:
            body.layers[number] = nn.Identity()
    if stage > 0:
        body.embed_tokens = nn.Identity()
    if stage < _STAGES - 1:
        body.norm, model.lm_head = nn.Identity(), nn.Identity()
    return kept


def _shard(model: Any, layers: list[Any], device: str, size: int) -> None:
    """As torchtitan does: the experts have a mesh of their own."""
    parallel = gcd(size, _EXPERTS)
    dense = init_device_mesh(device, (_STAGES, size), mesh_dim_names=("pp", "fsdp"))
    sparse = init_device_mesh(
        device,
        (_STAGES, size // parallel, parallel),
        mesh_dim_names=("pp", "efsdp", "ep"),
    )
    for layer in layers:
        experts = layer.mlp.experts
        for name, param in list(experts.named_parameters()):
            divided = distribute_tensor(param, sparse["ep"], [Shard(0)])
            experts.register_parameter(name, nn.Parameter(divided))
        fully_shard(experts, mesh=sparse["efsdp"])
        fully_shard(layer, mesh=dense["fsdp"])
    fully_shard(model, mesh=dense["fsdp"])
