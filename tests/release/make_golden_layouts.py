"""Adds golden checkpoints of layouts that are not dense.

``python -m tests.release.make_golden_layouts FOLDER NAME...``, never over a folder that
exists. Those in ``format-1-apart`` were written by 0.1.0, which stored each rank apart.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.placement_types import _StridedShard

from asyncckpt import AsyncCheckpointer
from tests.support.dcp_loops import Models, Optimizers
from tests.support.pipelines import Job, Plan
from tests.support.ranks import run_ranks

RANKS = 4


class Pipeline:
    def __init__(self, plan, seed, form):
        self._job = job = Job(plan, seed)
        self.step, self.gather, self.source = job.step, job.gather, job.source
        if form != "lists":
            self.source = {name: parts[0] for name, parts in job.source.items()}
        if form == "wrappers":
            self.source["model"] = Models(job.stages)
            self.source["optimizer"] = Optimizers(job.stages, job.optimizers)


class Packed:
    """A gate and an up projection in one weight, each cut among the ranks."""

    def __init__(self, seed, sharded):
        torch.manual_seed(seed)
        weight = torch.randn(16, 3)
        self._sharded = sharded
        if sharded:
            own = [block.chunk(RANKS)[dist.get_rank()] for block in weight.chunk(2)]
            mesh, packed = (
                init_device_mesh("cpu", (RANKS,)),
                _StridedShard(0, split_factor=2),
            )
            weight = DTensor.from_local(torch.cat(own), mesh, [packed])
        self.source = {"model": nn.ParameterList([weight])}

    def step(self, number):
        self.source["model"][0].data.mul_(2)

    def gather(self):
        weight = self.source["model"][0].detach()
        if self._sharded:
            parts = [None] * RANKS
            dist.all_gather_object(parts, weight.to_local().chunk(2))
            weight = torch.cat([own[block] for block in range(2) for own in parts])
        return {"model/0": weight.clone()}


class Quantised:
    """8-bit moments, and a sparse buffer."""

    def __init__(self, seed):
        from torchao.optim import AdamW8bit

        torch.compiler.set_stance("force_eager")
        torch.manual_seed(seed)
        self._model = nn.Linear(64, 64, bias=False, dtype=torch.bfloat16)
        self._model.register_buffer("edges", torch.rand(3, 3).round().to_sparse())
        self._optimizer = AdamW8bit(self._model.parameters())
        self.source = {"model": self._model, "optimizer": self._optimizer}

    def step(self, number):
        self._model.weight.grad = self._model.weight.detach().cos()
        self._optimizer.step()

    def gather(self):
        moment = self._optimizer.state[self._model.weight]["exp_avg"]
        found = {
            "weight": self._model.weight.detach(),
            "edges": self._model.edges.to_dense(),
        }
        parts = {key: getattr(moment, key) for key in ("codes", "scale", "qmap")}
        return {name: tensor.clone() for name, tensor in (found | parts).items()}


def build(name, seed, *, whole=False):
    """Return the job called ``name``, or if ``whole`` the same on one process."""
    if name == "packing":
        return Packed(seed, not whole)
    if name == "composites":
        return Quantised(seed)
    plan, form = {
        "stages": (Plan((1, 1, 1, 1), pp=2, data="fsdp", ep=2, tied=True), "lists"),
        "plain": (Plan((2, 2), pp=2), "single"),
        "ddp": (Plan((2, 2), pp=2, data="ddp"), "single"),
        "fsdp2": (Plan((2, 2), pp=2, data="fsdp"), "single"),
        "wrappers": (Plan((2, 2), pp=2, data="fsdp"), "wrappers"),
    }[name]
    return Pipeline(Plan(tied=plan.tied) if whole else plan, seed, form)


def make(folder, name):
    job = build(name, 0)
    job.step(0)
    AsyncCheckpointer(job.source, folder / name).save(1).result()
    return job.gather()


def main(folder, names):
    folder.mkdir(parents=True)
    for name in names:
        tensors = run_ranks(0 if name == "composites" else RANKS, make, folder, name)[0]
        save_file(tensors, folder / f"{name}.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:])
