"""A sharded job that saves rarely to its run, and every few steps to its nodes.

    torchrun --nproc-per-node 2 examples/local_tier.py runs/local /dev/shm/ckpt

Kill it and run the same command, and it goes on from the local tier. lose_a_node.py
runs it on three nodes and takes one away. It trains on the CPU.
"""

import argparse
import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from asyncckpt import AsyncCheckpointer, LocalTier


def say(text: str) -> None:
    if dist.get_rank() == 0:  # in one write, so that no log line lands inside it
        print(f"{text}\n", end="", flush=True)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("run", help="the run's folder or URL, which all nodes share")
parser.add_argument("local", help="a folder on this node's own memory or disk")
parser.add_argument("--steps", type=int, default=240)
args = parser.parse_args()

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(8192, 16)
dataset = TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True))
loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))
model = nn.Sequential(
    nn.Linear(16, 384), nn.GELU(), nn.Linear(384, 384), nn.GELU(), nn.Linear(384, 1)
)
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

with AsyncCheckpointer(
    {"model": model, "optimizer": optimizer},
    args.run,
    every=100,
    local=LocalTier(args.local, every=3),
) as checkpointer:
    resumed = checkpointer.load()
    step = resumed.step if resumed else 0
    batches = checkpointer.batches(loader, epochs=1_000_000)
    while step < args.steps:
        x, y = next(batches)
        loss = nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        say(f"step {step}: loss {loss.item()}")
        if step == args.steps:
            checkpointer.save(step)
        else:
            checkpointer.maybe_save(step)

weights = b"".join(w.full_tensor().numpy(force=True) for w in model.parameters())
say(f"weights: SHA-256 {hashlib.sha256(weights).hexdigest()}")
dist.barrier()
dist.destroy_process_group()
