"""Runs the code of docs/migration.md: once to move over, and once to restart."""

import re
import shutil
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from asyncckpt import AsyncCheckpointer
from tests.integrations.mappings import local_state, make_job
from tests.support.ranks import run_ranks
from tests.support.strategies import build, full_weights, train_step

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"
EPOCHS, OLD_STEP = 3, 3  # an epoch is 2 updates, and the first has 2 batches


def run_snippet(heading, **names):
    section = PAGE.read_text().partition(f"## From {heading}")[2]
    names |= {"AsyncCheckpointer": AsyncCheckpointer, "epochs": EPOCHS}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names


class WithAccelerate:
    heading = "`accelerator.save_state`"

    def __init__(self, strategy, seed, samples=16):
        *self.job, self.loader = build(
            strategy, seed=seed, accumulation=2, samples=samples
        )
        self.names = {"accelerator": self.job[0]}
        self.save_the_old_way = self.job[0].save_state

    def step(self, batch):
        return train_step(*self.job, batch)

    def state(self):
        return {n: w.tolist() for n, w in full_weights(*self.job[:2]).items()}


class WithDeepSpeed:
    heading = "DeepSpeed"

    def __init__(self, name, seed):
        self.job = make_job(name, seed)
        self.loader, self.step = self.job.loader, self.job.step
        self.names = {"engine": (engine := self.job.source["net"])}
        self.save_the_old_way = engine.save_checkpoint
        for module in engine.modules():  # its checkpoint holds no random state
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0

    def state(self):
        return local_state(self.job)


JOBS = {
    "ddp": partial(WithAccelerate, "ddp"),
    "ddp_short_update": partial(WithAccelerate, "ddp", samples=12),
    "zero2": partial(WithAccelerate, "zero2"),
    "engine_zero3": partial(WithDeepSpeed, "engine_zero3"),
}


def all_batches(loader):
    for epoch in range(EPOCHS):
        (loader if hasattr(loader, "set_epoch") else loader.sampler).set_epoch(epoch)
        yield from loader


def go_on(folder, name, seed):
    job = JOBS[name](seed)
    checkpointer = run_snippet(
        job.heading,
        **job.names,
        loader=job.loader,
        path=folder / name,
        old_folder=str(folder / "old" / name),
        old_step=OLD_STEP,
    )["checkpointer"]
    return list(map(job.step, checkpointer.batches(job.loader, EPOCHS))), job.state()


def run_and_move(folder):
    results = {}
    for name, make in JOBS.items():
        job = make(0)
        batches = all_batches(job.loader)
        for batch in islice(batches, len(job.loader) + 2):
            job.step(batch)
        job.save_the_old_way(str(folder / "old" / name))
        dist.barrier()
        results[name] = (
            (list(map(job.step, batches)), job.state()),
            go_on(folder, name, 1),
        )
    return results


def restart(folder):
    return {name: go_on(folder, name, 2) for name in JOBS}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    moved = run_ranks(2, run_and_move, folder)
    shutil.rmtree(folder / "old")
    return moved, run_ranks(2, restart, folder)


@pytest.mark.parametrize("name", JOBS)
def test_a_moved_job_ends_as_the_old_one_would_have(runs, name):
    for first, restarted in zip(*runs, strict=True):
        whole, moved = first[name]
        assert moved[0] == restarted[name][0] == whole[0]
        assert moved[1] == restarted[name][1] == whole[1]
