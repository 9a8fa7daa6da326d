"""A mixture of experts in plain torch, sharded the way torchtitan does it."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.nn import functional as F

from tests.support.moe import VOCAB

WIDTH = 12  # Beyond dimension 0, FSDP needs a size that the ranks divide.


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.w13 = nn.Parameter(torch.randn(count, 2, WIDTH, WIDTH) / 3)
        self.w2 = nn.Parameter(torch.randn(count, WIDTH, WIDTH) / 3)

    def forward(self, tokens, weights):
        if not isinstance(self.w2, DTensor):
            return _mix(tokens, weights, self.w13, self.w2)
        # Each rank runs its own experts on the tokens of its whole group.
        mesh = self.w2.device_mesh
        tokens, weights = (
            DTensor.from_local(each, mesh, [Shard(0)])
            .redistribute(placements=[Replicate()])
            .to_local(grad_placements=[Partial()])
            for each in (tokens, weights)
        )
        weights = weights.chunk(mesh.size(), dim=1)[mesh.get_local_rank()]
        part = _mix(tokens, weights, self.w13.to_local(), self.w2.to_local())
        summed = DTensor.from_local(part, mesh, [Partial()])
        return summed.redistribute(placements=[Shard(0)]).to_local().clone()


def _mix(tokens, weights, w13, w2):
    gate, up = torch.einsum("td,enfd->ntef", tokens, w13)
    return torch.einsum("tef,edf,te->td", F.silu(gate) * up, w2, weights)


class Block(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.router = nn.Linear(WIDTH, count, bias=False)
        self.experts = Experts(count)
        self.register_buffer("expert_bias", torch.zeros(count))
        self.register_buffer("tokens_per_expert", torch.zeros(count), persistent=False)

    def forward(self, tokens):
        scores = self.router(tokens).sigmoid()
        chosen = F.one_hot((scores + self.expert_bias).argmax(-1), scores.shape[-1])
        if torch.is_grad_enabled():
            self.tokens_per_expert += chosen.sum(0)
        return tokens + self.experts(tokens, scores * chosen)

    def balance(self):
        """Move the bias towards the experts that got few tokens."""
        counts = self.tokens_per_expert
        if dist.is_initialized():
            dist.all_reduce(counts)
        change = 0.05 * torch.sign(counts.mean() - counts)
        self.expert_bias += change - change.mean()
        counts.zero_()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.Embedding(VOCAB, WIDTH)
        self.layers = nn.ModuleList([Block(4), Block(2)])
        self.head = nn.Linear(WIDTH, VOCAB)

    def forward(self, ids):
        tokens = self.embeddings(ids.flatten())
        for layer in self.layers:
            tokens = layer(tokens)
        return self.head(tokens).view(*ids.shape, -1).clone()


def build(seed, fsdp_size=1, ep_size=1, dp_replicate_size=1):
    torch.manual_seed(seed)
    model = Model()
    if fsdp_size == 1:
        return model
    outer = ("dp_replicate",) if dp_replicate_size > 1 else ()
    dense = init_device_mesh(
        "cpu", (dp_replicate_size, fsdp_size), mesh_dim_names=("dp_replicate", "fsdp")
    )[*outer, "fsdp"]
    sparse = init_device_mesh(
        "cpu",
        (dp_replicate_size, fsdp_size // ep_size, ep_size),
        mesh_dim_names=("dp_replicate", "efsdp", "ep"),
    )
    for layer in model.layers:
        experts = layer.experts
        for name, param in experts.named_parameters() if ep_size > 1 else ():
            cut = distribute_tensor(param.detach(), sparse["ep"], [Shard(0)])
            setattr(experts, name, nn.Parameter(cut))
        fully_shard(
            experts,
            mesh=sparse[*outer, "efsdp"] if ep_size > 1 else dense,
            # With more ranks than experts, each expert's matrix rows are cut.
            shard_placement_fn=_rows if fsdp_size > len(experts.w2) else None,
        )
        fully_shard(layer, mesh=dense)
    fully_shard(model, mesh=dense)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
    return model


def _rows(param):
    return Shard(param.ndim - 2)
