"""Runs the code of docs/migration.md: once to move over, and once to restart."""

import os
import re
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from asyncckpt import AsyncCheckpointer
from tests.integrations.mappings import data, local_state, make_job
from tests.runtime.helpers import logged
from tests.support.ranks import run_ranks
from tests.support.strategies import build, full_weights, train_step

PAGE = Path(__file__).parents[2] / "docs" / "migration.md"
# On two ranks an epoch is 5 batches of 4 samples, the last padded, and an update is 2.
SAMPLES, EPOCHS = 19, 3


def run_snippet(heading, **names):
    section = PAGE.read_text().partition(f"# {heading}")[2]
    names |= {"AsyncCheckpointer": AsyncCheckpointer, "epochs": EPOCHS}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], names)
    return names


class WithAccelerate:
    old_unit = 8

    def __init__(self, strategy, seed):
        accumulation = 4 // dist.get_world_size()
        *self.job, self.loader = build(
            strategy, seed=seed, accumulation=accumulation, samples=SAMPLES
        )
        self.source = self.job[0]
        self.save_the_old_way = self.source.save_state

    def step(self, batch):
        loss = train_step(*self.job, batch)
        return batch.tolist(), self.source.sync_gradients, loss

    def state(self):
        return {n: w.tolist() for n, w in full_weights(*self.job[:2]).items()}


class WithDeepSpeed:
    old_unit = 4

    def __init__(self, name, seed):
        self.job = make_job(name, seed)
        rows = [*data(), *(row.flip(0) for row in data())][:SAMPLES]
        self.loader = DataLoader(rows, 2, sampler=DistributedSampler(rows))
        self.source = {"model": (engine := self.job.source["net"])}
        self.save_the_old_way = engine.save_checkpoint
        for module in engine.modules():  # its checkpoint holds no random state
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0

    def step(self, batch):
        return batch.tolist(), None, self.job.step(batch)

    def state(self):
        return local_state(self.job)


# Each case: the kind of job, its strategy, and the batches before the old tool's save.
CASES = {
    "mid_epoch": (WithAccelerate, "ddp", 7),
    "end_of_an_epoch": (WithAccelerate, "ddp", 5),
    "zero2": (WithAccelerate, "zero2", 7),
    "engine": (WithDeepSpeed, "engine_zero3", 8),
}
ON_ONE_RANK = ("mid_epoch", "zero2")


def all_batches(loader):
    for epoch in range(EPOCHS):
        (loader if hasattr(loader, "set_epoch") else loader.sampler).set_epoch(epoch)
        yield from loader


def go_on(job, path, old):
    checkpointer = AsyncCheckpointer(job.source, path)
    with logged("WARNING") as warnings:
        resumed = run_snippet(
            "Going on",
            checkpointer=checkpointer,
            loader=job.loader,
            old=old,
            old_update=8,
            old_unit=job.old_unit,
            batch=2 * dist.get_world_size(),
        )["resumed"]
    checkpointer.save(resumed.step).result()
    steps = list(map(job.step, checkpointer.batches(job.loader, EPOCHS)))
    return steps, job.state(), warnings


def run_and_move(folder):
    results = {}
    for name, (kind, strategy, count) in CASES.items():
        job, old = kind(strategy, 0), folder / "old" / name
        batches = all_batches(job.loader)
        for batch in islice(batches, count):
            job.step(batch)
        job.save_the_old_way(str(old))
        dist.barrier()
        whole = list(map(job.step, batches)), job.state()
        results[name] = whole, go_on(kind(strategy, 1), folder / name, old)
    return results


def move_to_one_rank(folder):
    results = {"steps": []}
    for name in ON_ONE_RANK:
        job = WithAccelerate("ddp", 1)
        results[name] = go_on(job, folder / "one" / name, folder / "old" / name)
    os.chdir(folder)
    os.rename("old/zero2", "old/global_step1000")
    for _ in range(2):
        names = run_snippet("Moving", accelerator=job.source, path="new")
        results["steps"].append(names["step"])
        names["checkpointer"].save(names["step"] + 1).result()
    return results


def restart(folder):
    return {
        name: go_on(kind(strategy, 2), folder / name, None)
        for name, (kind, strategy, _) in CASES.items()
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    moved = run_ranks(2, run_and_move, folder)
    (alone,) = run_ranks(1, move_to_one_rank, folder)
    shutil.rmtree(folder / "old")
    return moved, run_ranks(2, restart, folder), alone


@pytest.mark.parametrize("name", CASES)
def test_a_moved_job_ends_as_the_old_one_would_have(runs, name):
    for first, restarted in zip(*runs[:2], strict=True):
        whole, moved = first[name]
        assert moved[0] == restarted[name][0] == whole[0]
        assert moved[1] == restarted[name][1] == whole[1]
        assert not [text for text in moved[2] if "position" in text]


def updates_of(*ranks):
    """The distinct samples of each update, over all ranks."""
    updates = [set()]
    for steps in zip(*ranks, strict=True):
        updates[-1] |= {tuple(row) for rows, *_ in steps for row in rows}
        updates += [set()] * steps[0][1]
    return updates


@pytest.mark.parametrize("name", ON_ONE_RANK)
def test_another_number_of_ranks_goes_on_from_the_same_sample(runs, name):
    theirs = updates_of(*(rank[name][0][0] for rank in runs[0]))
    ours = updates_of(runs[2][name][0])
    # Only several ranks pad an epoch's last update.
    assert list(map(len, ours)) == [8, 3, 8, 8, 3, 0]
    assert all(mine <= other for mine, other in zip(ours, theirs, strict=True))


def test_the_one_call_takes_the_old_checkpoint_only_until_there_is_a_new_one(runs):
    assert runs[2]["steps"] == [4, 5]


def test_a_new_class_of_scheduler_is_stepped_to_the_saved_step(tmp_path):
    def build(schedule):
        optimizer = torch.optim.AdamW((model := torch.nn.Linear(1, 1)).parameters(), 1)
        return {
            "model": model,
            "optimizer": optimizer,
            "scheduler": schedule(optimizer),
        }

    old = build(lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.5))
    for _ in range(3):
        old["model"](torch.ones(1)).backward()
        old["optimizer"].step()
        old["scheduler"].step()
    torch.save(
        {name: each.state_dict() for name, each in old.items()}, tmp_path / "a.pt"
    )
    new = build(lambda o: torch.optim.lr_scheduler.LambdaLR(o, lambda step: 0.5**step))
    checkpointer = AsyncCheckpointer(new, tmp_path / "run")
    run_snippet(
        "Another class", checkpointer=checkpointer, old=tmp_path / "a.pt", **new
    )
    assert new["optimizer"].param_groups[0]["lr"] == 0.125
    assert new["scheduler"].last_epoch == 3
