"""A loop in torchtitan's style, with AsyncCheckpointer for its CheckpointManager.

    torchrun --nproc-per-node 2 examples/titan_style.py run --steps 20
    torchrun --nproc-per-node 3 examples/titan_style.py run --steps 40 --restart-data

The first three classes stand in for torchtitan's own, and keep the same state. It runs
on GPUs, and without them on the CPU. docs/recipes.md explains it.
"""

import argparse
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.lr_scheduler import LambdaLR

from asyncckpt import AsyncCheckpointer

LENGTH, WIDTH, GLOBAL_BATCH, WARMUP = 16, 32, 12, 10


class LRSchedulersContainer(Stateful):
    """One scheduler for each optimizer. Its state is only the step."""

    def __init__(self, optimizers):
        self.schedulers = [
            LambdaLR(optimizer, lambda step: min((step + 1) / WARMUP, 1.0))
            for optimizer in optimizers
        ]

    def step(self):
        for scheduler in self.schedulers:
            scheduler.step()

    def state_dict(self):
        return {"last_epoch": self.schedulers[0].last_epoch}

    def load_state_dict(self, state):
        for scheduler in self.schedulers:
            scheduler.last_epoch = state["last_epoch"]


class DataLoader(Stateful):
    """An endless stream. Each rank has its own place, in one number of ranks."""

    def __init__(self, rank, ranks):
        text = torch.tensor(list("\n".join(topics.values()).encode()))
        self.samples = text.unfold(0, LENGTH + 1, LENGTH)[rank::ranks]
        self.key, self.ranks, self.position = f"dp_rank_{rank}", ranks, 0

    def __iter__(self):
        while True:
            rows = self.position + torch.arange(GLOBAL_BATCH // self.ranks)
            self.position += len(rows)
            yield self.samples[rows % len(self.samples)]

    def state_dict(self):
        return {"dp_world_size": self.ranks, self.key: self.position}

    def load_state_dict(self, state):
        if state["dp_world_size"] != self.ranks:
            raise ValueError("The number of ranks has changed. Pass --restart-data.")
        self.position = state[self.key]


class TrainState(Stateful):
    step = ntokens_seen = 0

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": self.ntokens_seen}

    def load_state_dict(self, state):
        self.step, self.ntokens_seen = state["step"], state["ntokens_seen"]


class Model(nn.Module):
    """Predicts the next byte."""

    def __init__(self):
        super().__init__()
        self.tok_embeddings = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleDict(
            (str(n), nn.TransformerEncoderLayer(WIDTH, 2, 64, 0.0, batch_first=True))
            for n in range(2)
        )
        self.output = nn.Linear(WIDTH, 256)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, ids.device)
        hidden = self.tok_embeddings(ids)
        for layer in self.layers.values():
            hidden = layer(hidden, mask)
        return self.output(hidden).transpose(1, 2).clone()


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", help="the run's folder or URL")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--interval", type=int, default=5, help="steps between saves")
parser.add_argument("--restart-data", action="store_true", help="for other ranks")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
torch.manual_seed(0)
model = Model()
for module in (*model.layers.values(), model):
    fully_shard(module, mesh=mesh)
model_parts = [model]  # in a pipeline, this rank's stages
optimizers = [torch.optim.AdamW(part.parameters(), lr=3e-3) for part in model_parts]
lr_schedulers = LRSchedulersContainer(optimizers)
dataloader = DataLoader(dist.get_rank(), dist.get_world_size())
train_state = TrainState()

states = {
    "model": model_parts,  # with no ModelWrapper
    "optimizer": list(optimizers),  # the same for an OptimizersContainer
    "lr_scheduler": lr_schedulers,
    "dataloader": dataloader,
    "train_state": train_state,
}
with AsyncCheckpointer(
    states, args.folder, every=args.interval, keep_last=3, overlap=True
) as checkpointer:
    but_data = [name for name in states if name != "dataloader"]
    checkpointer.load(only=but_data if args.restart_data else None)
    batches = iter(dataloader)
    while train_state.step < args.steps:
        tokens = next(batches).to(device)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()  # It waits for the copy, as maybe_wait_for_staging did.
            optimizer.zero_grad()
        lr_schedulers.step()
        train_state.step += 1
        train_state.ntokens_seen += GLOBAL_BATCH * LENGTH
        if dist.get_rank() == 0:
            print(f"step {train_state.step}: loss {loss.item():.6f}", flush=True)
        if train_state.step == args.steps:
            checkpointer.save(train_state.step)
        else:
            checkpointer.maybe_save(train_state.step)
dist.destroy_process_group()
