"""A tiny mixture of experts in real pipeline stages, with FSDP, TP and expert sharding.

Stages keep the names that their layers have in the whole model, as torchtitan's do.
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Shard,
    distribute_tensor,
    parallel,
)
from torch.nn import functional

VOCAB, WIDTH, HIDDEN, EXPERTS, DEPTH, CONTEXT, BATCH = 23, 7, 12, 4, 4, 5, 4


class Experts(nn.Module):
    """Every expert sees every token. Sharded, each rank runs its own for its group."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 5) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, 5, WIDTH) / 4)

    def forward(self, x, scores):
        if not isinstance(self.up, DTensor):
            return self._mix(x, scores, self.up, self.down)
        mesh = self.up.device_mesh
        x, scores = (
            DTensor.from_local(t, mesh, [Shard(0)]).full_tensor(
                grad_placements=[Partial()]
            )
            for t in (x, scores)
        )
        scores = scores.chunk(mesh.size(), -1)[mesh.get_local_rank()]
        mixed = self._mix(x, scores, self.up.to_local(), self.down.to_local())
        summed = DTensor.from_local(mixed, mesh, [Partial()])
        return summed.redistribute(placements=[Shard(0)]).to_local()

    @staticmethod
    def _mix(x, scores, up, down):
        hidden = torch.einsum("btw,ewh->bteh", x, up).tanh()
        return torch.einsum("bteh,ehw,bte->btw", hidden, down, scores)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), Experts()
        self.register_buffer("bias", torch.zeros(EXPERTS))  # Training changes it.
        self.updates = 0

    def forward(self, x):
        x = x + self.down(self.up(x).tanh())
        return x + self.experts(x, (self.router(x) + self.bias).softmax(-1))

    def get_extra_state(self):
        return {"updates": self.updates}

    def set_extra_state(self, state):
        self.updates = state["updates"]


class MoE(nn.Module):
    """The whole model, or a stage that has some ``layers`` of it."""

    def __init__(self, layers=range(DEPTH), *, tied=False, renumbered=False):
        super().__init__()
        embed, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB, bias=False)
        if tied:
            head.weight = embed.weight
        every = [Layer() for _ in range(DEPTH)]
        self.embed = embed if 0 in layers else None
        first = layers[0] if renumbered else 0
        self.layers = nn.ModuleDict({str(n - first): every[n] for n in layers})
        self.head = head if DEPTH - 1 in layers else None

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head else x


@dataclass(frozen=True)
class Plan:
    """``split`` has each stage's count of layers. Stages go to ``pp`` ranks in turn."""

    split: tuple[int, ...] = (DEPTH,)
    pp: int = 1
    data: str = ""  # "fsdp", "ddp", "fsdp1", "tp", or nothing: each rank on its own
    ep: int = 1
    tied: bool = False
    renumbered: bool = False

    def __str__(self):
        parts = [
            "+".join(map(str, self.split)),
            f"pp{self.pp}",
            self.data,
            f"ep{self.ep}",
        ]
        return "-".join(
            filter(None, [*parts, "tied" * self.tied, "renumbered" * self.renumbered])
        )


def adamw(model):
    """Its groups and rates depend on the weights, so a mix-up of groups shows."""
    groups = {}
    for name, param in model.named_parameters():
        is_late = any(f"layers.{n}." in name for n in (2, 3))
        key = is_late, param.ndim > 1, isinstance(param, DTensor) and param.device_mesh
        group = {"lr": 0.02 if is_late else 0.01, "weight_decay": 0.1 * key[1]}
        groups.setdefault(key, {"params": [], **group})["params"].append(param)
    return torch.optim.AdamW(groups.values())


class Job:
    def __init__(self, plan, seed=0, make_optimizer=adamw):
        self.plan = plan
        world = dist.get_world_size() if dist.is_initialized() else 1
        self._dp = world // plan.pp
        self.pp_rank, self._dp_rank = divmod(
            dist.get_rank() if world > 1 else 0, self._dp
        )
        if dist.is_initialized():
            self.mesh, self._sparse = _meshes(plan, self._dp)
        self.numbers = range(self.pp_rank, len(plan.split), plan.pp)
        self.stages = []
        for number in self.numbers:
            torch.manual_seed(seed)
            first = sum(plan.split[:number])
            layers = range(first, first + plan.split[number])
            stage = MoE(layers, tied=plan.tied, renumbered=plan.renumbered)
            stage.first = first if plan.renumbered else 0
            self.stages.append(self._sharded(stage))
        self.optimizers = [make_optimizer(stage) for stage in self.stages]
        self.schedulers = [
            torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
            for optimizer in self.optimizers
        ]
        self._schedule = None

    @property
    def source(self):
        parts = self.stages, self.optimizers, self.schedulers
        return dict(zip(("model", "optimizer", "scheduler"), parts, strict=True))

    def step(self, number):
        """Make one update, and return the loss on the last stage."""
        seed = 100 * number + (0 if self.plan.data in ("tp", "") else self._dp_rank)
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(VOCAB, (BATCH, CONTEXT + 1), generator=generator)
        inputs, targets, losses = tokens[:, :-1].contiguous(), tokens[:, 1:], []
        if self.plan.pp == 1:
            for stage in self.stages:
                inputs = stage(inputs)
            losses.append(_loss(inputs, targets))
            losses[0].backward()
        else:
            self._schedule = self._schedule or self._make_schedule()
            last = {"target": targets, "losses": losses}
            is_last = len(self.plan.split) - 1 in self.numbers
            self._schedule.step(
                *[inputs] * (0 in self.numbers), **(last if is_last else {})
            )
        if self.plan.tied and len(self.plan.split) > 1:
            self._sum_tied_gradients()
        for optimizer, scheduler in zip(self.optimizers, self.schedulers, strict=True):
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        for _, layer in self._layers():
            layer.bias[number % EXPERTS] += 0.125
            layer.updates += 1
        return [loss.item() for loss in losses]

    def gather(self):
        """All stages' state by global name, through DTensor's own gather."""
        found = {}
        for stage, optimizer, scheduler in zip(*self.source.values(), strict=True):
            module = getattr(stage, "module", stage)
            groups = zip(optimizer.param_groups, scheduler.base_lrs, strict=True)
            options = {
                p: (g["lr"], g.get("weight_decay"), lr)
                for g, lr in groups
                for p in g["params"]
            }
            for name, param in module.named_parameters(remove_duplicate=False):
                name = _global(name, module.first)
                found[f"model/{name}"] = _whole(param)
                found[f"options/{name}"] = torch.tensor(options[param])
                for key, value in optimizer.state.get(param, {}).items():
                    found[f"optimizer/model/{name}/{key}"] = _whole(value)
        for name, layer in self._layers():
            found[f"model/{name}.bias"] = layer.bias.clone()
            found[f"updates/{name}"] = torch.tensor(layer.updates)
        if not dist.is_initialized():
            return found
        of_ranks = [None] * dist.get_world_size()
        dist.all_gather_object(of_ranks, found)
        for of_rank in of_ranks:
            for name, value in of_rank.items():
                assert found.setdefault(name, value).equal(value), name
        return found

    def _layers(self):
        for stage in self.stages:
            module = getattr(stage, "module", stage)
            for key, layer in module.layers.items():
                yield (
                    f"layers.{int(key) + module.first}",
                    getattr(layer, "module", layer),
                )

    def _sharded(self, stage):
        kind = self.plan.data
        if kind == "ddp":
            return nn.parallel.DistributedDataParallel(
                stage, process_group=self.mesh["dp"].get_group()
            )
        if kind == "fsdp1":
            return FullyShardedDataParallel(
                stage,
                self.mesh["dp"].get_group(),
                use_orig_params=True,
                device_id=torch.device("cpu"),
            )
        for layer in stage.layers.values():
            if kind == "tp":
                styles = {
                    "up": parallel.ColwiseParallel(),
                    "down": parallel.RowwiseParallel(),
                }
                parallel.parallelize_module(layer, self.mesh["dp"], styles)
            if self.plan.ep > 1:
                for key, param in list(layer.experts.named_parameters()):
                    sharded = distribute_tensor(param, self._sparse["ep"], [Shard(0)])
                    layer.experts.register_parameter(key, nn.Parameter(sharded))
                fully_shard(layer.experts, mesh=self._sparse["efsdp"])
            if kind == "fsdp":
                fully_shard(layer, mesh=self.mesh["dp"])
        return fully_shard(stage, mesh=self.mesh["dp"]) if kind == "fsdp" else stage

    def _make_schedule(self):
        count, group = len(self.plan.split), self.mesh["pp"].get_group()
        stages = []
        for number, module in zip(self.numbers, self.stages, strict=True):
            width = VOCAB if number == count - 1 else WIDTH
            hidden = torch.zeros(BATCH // 2, CONTEXT, WIDTH, requires_grad=True)
            given = (
                hidden if number else torch.zeros(BATCH // 2, CONTEXT, dtype=torch.long)
            )
            gives = torch.zeros(BATCH // 2, CONTEXT, width, requires_grad=True)
            stages.append(
                pipelining.PipelineStage(
                    module,
                    number,
                    count,
                    torch.device("cpu"),
                    given,
                    gives,
                    group=group,
                )
            )
        is_old = torch.__version__ < "2.10"
        for stage in (
            stages if is_old else ()
        ):  # Its greeting has the wrong size for gloo.
            stage._get_init_p2p_neighbors_ops = list
        if len(stages) > 1:
            return pipelining.ScheduleInterleaved1F1B(stages, 2, _loss)
        kind = pipelining.Schedule1F1B if count == 2 else pipelining.ScheduleGPipe
        schedule = kind(stages[0], count if is_old else 2, _loss)
        schedule._n_microbatches = 2  # torch 2.9 asks for one for each stage.
        return schedule

    def _sum_tied_gradients(self):
        modules = [getattr(stage, "module", stage) for stage in self.stages]
        ends = [end for m in modules for end in (m.embed, m.head) if end is not None]
        grads = [end.weight.grad for end in ends]
        grads = [g.to_local() if isinstance(g, DTensor) else g for g in grads]
        rows = torch.arange(VOCAB).chunk(self._dp)[self._dp_rank]
        total = sum(
            grads, torch.zeros(len(rows) if self.plan.data == "fsdp" else VOCAB, WIDTH)
        )
        if self.plan.pp > 1:
            dist.all_reduce(total, group=self.mesh["pp"].get_group())
        for grad in grads:
            grad.copy_(total)


_known_meshes = {}


def _meshes(plan, dp):
    """A dense mesh, and a second root mesh for the experts. Each takes sockets."""
    key = plan.pp, plan.ep
    if key not in _known_meshes:
        _known_meshes[key] = (
            init_device_mesh("cpu", (plan.pp, dp), mesh_dim_names=("pp", "dp")),
            init_device_mesh(
                "cpu",
                (plan.pp, dp // plan.ep, plan.ep),
                mesh_dim_names=("pp", "efsdp", "ep"),
            ),
        )
    return _known_meshes[key]


def _loss(logits, targets):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _whole(value):
    return (
        (value.full_tensor() if isinstance(value, DTensor) else value).detach().clone()
    )


def _global(name, first):
    head, *rest = name.split(".")
    if head == "layers":
        rest[0] = str(int(rest[0]) + first)
    return ".".join((head, *rest))


def assert_same(found, wanted, label=""):
    assert found.keys() == wanted.keys(), (label, found.keys() ^ wanted.keys())
    assert [name for name in wanted if not found[name].equal(wanted[name])] == [], label
