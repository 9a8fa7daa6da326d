"""A job that can be stopped at any time, and goes on where it was.

    torchrun --nproc-per-node 2 examples/preemptible.py runs/preemptible

Send torchrun a SIGTERM or press Ctrl-C, and all ranks save one step and leave. Run the
same command to resume. preemptible.slurm does both under Slurm.
"""

import argparse
import signal
from datetime import timedelta

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from asyncckpt import AsyncCheckpointer

parser = argparse.ArgumentParser()
parser.add_argument("path", help="the run's folder or URL")
parser.add_argument("--steps", type=int, default=20_000)
args = parser.parse_args()

accelerator = Accelerator(cpu=not torch.cuda.is_available())
set_seed(0)
inputs = torch.randn(65_536, 16)
dataset = TensorDataset(inputs, inputs.sin().sum(dim=1, keepdim=True))
# Workers that are forked live through the signal.
loader = DataLoader(
    dataset, batch_size=32, shuffle=True, num_workers=1, multiprocessing_context="fork"
)
model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

with AsyncCheckpointer(
    accelerator,
    args.path,
    every=timedelta(minutes=10),  # for the deaths that come with no signal
    preemption_signals=[signal.SIGTERM, signal.SIGINT],
    keep_last=2,
) as checkpointer:
    resumed = checkpointer.load()
    step = resumed.step if resumed else 0
    batches = checkpointer.batches(loader, epochs=1_000_000)
    while step < args.steps and not checkpointer.preempted:
        x, y = next(batches)
        loss = nn.functional.mse_loss(model(x), y)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if step % 100 == 1:
            accelerator.print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if step == args.steps:
            checkpointer.save(step)
        else:
            checkpointer.maybe_save(step)

# Leaving the `with` has waited for the commit.
accelerator.print(f"{'Preempted' if checkpointer.preempted else 'Done'} at step {step}")
accelerator.end_training()
