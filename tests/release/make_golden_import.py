"""Adds a golden copy of another tool's checkpoint.

``python -m tests.release.make_golden_import FOLDER``, never over a folder that exists.
"""

import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn

from asyncckpt.cli.app import app


class Job:
    """A tied weight, an optimizer by position, and a scheduler with integer keys."""

    def __init__(self, seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        optimizer = torch.optim.AdamW(model.parameters(), 0.1 + seed)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2 + seed], 0.5)
        self.source = {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    def step(self):
        model, optimizer, scheduler = self.source.values()
        for weight in model.parameters():
            weight.grad = weight.detach() + 1
        optimizer.step()
        scheduler.step()

    def gather(self):
        model, optimizer, scheduler = self.source.values()
        found = dict(model.state_dict())
        for number, state in optimizer.state_dict()["state"].items():
            found |= {f"{number}/{key}": tensor for key, tensor in state.items()}
        found["lr"] = torch.tensor(optimizer.param_groups[0]["lr"])
        found["milestones"] = torch.tensor(list(scheduler.milestones))
        return {name: tensor.clone() for name, tensor in found.items()}


def main(folder):
    folder.mkdir(parents=True)
    job = Job(0)
    job.step()
    save_file(job.gather(), folder / "imported.safetensors")
    state = {name: each.state_dict() for name, each in job.source.items()}
    with tempfile.TemporaryDirectory() as scratch:
        torch.save(state | {"epoch": 7}, f"{scratch}/old.pt")
        app(["copy", f"{scratch}/old.pt", str(folder / "imported")])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
