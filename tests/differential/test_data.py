"""Whatever a loader is made of, a resume goes on as the uninterrupted run does."""

import os
import random
import warnings
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.data import stateful
from tests.data.jobs import (
    Case,
    Counting,
    Job,
    Numbers,
    OwnNoise,
    StatefulFlow,
    own_generator,
    warnings_logged,
)
from tests.faults.job import LONG, from_all
from tests.support.ranks import run_ranks

FIRST = int(os.environ.get("ASYNCCKPT_SEED", "0"))
SIZE = 22

DATASETS = {
    "plain": Numbers,
    "noisy": lambda: Numbers(noisy=True),
    "own generator": OwnNoise,
    "counting": Counting,
}
STREAMS = {
    "stateful": StatefulFlow,
    "keeps its count": stateful.KeepsItsCount,
    "hub": lambda: stateful.hub_stream(shuffled=False),
    "hub with a buffer": stateful.hub_stream,
    "around a buffer": stateful.AroundAStream,
}
ORDERS = {
    "sequential": dict,
    "shuffle": lambda: {"shuffle": True},
    "own generator": lambda: {"shuffle": True, "generator": own_generator()},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler(torch.ones(SIZE), 17)},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(SIZE), 1, 0)},
    "counts its passes": lambda: {"batch_sampler": stateful.Buckets()},
    "keeps its position": lambda: {"sampler": stateful.Positioned()},
    "keeps its count": lambda: {
        "sampler": StatefulDistributedSampler(range(SIZE), 1, 0)
    },
}


@dataclass(frozen=True)
class Recipe:
    dataset: str
    order: str | None  # None for a stream
    is_torchdatas: bool
    prepared: str | None
    workers: int
    batch_size: int
    drop_last: bool
    peeks: bool  # at a batch before training, as to find its shape

    def loader(self):
        dataset = (DATASETS if self.order else STREAMS)[self.dataset]()
        options = ORDERS[self.order]() if self.order else {}
        if "batch_sampler" not in options:
            options |= {"batch_size": self.batch_size, "drop_last": self.drop_last}
        if self.workers:
            options |= {"num_workers": self.workers, "multiprocessing_context": "fork"}
        if "hub" in self.dataset or "buffer" in self.dataset:
            options["collate_fn"] = stateful.numbers_of
        is_own = self.is_torchdatas and not self.prepared
        loader = (StatefulDataLoader if is_own else data.DataLoader)(dataset, **options)
        if self.peeks:
            next(iter(loader))
        return loader

    def case(self):
        config = {
            "dispatch_batches": self.prepared == "dispatched",
            "use_stateful_dataloader": self.is_torchdatas,
        }
        return Case(self.loader, config if self.prepared else None)


def draw(seed):
    rng = random.Random(seed)
    is_stream = rng.random() < 0.35
    dataset = rng.choice(list(STREAMS if is_stream else DATASETS))
    recipe = Recipe(
        dataset,
        order=None if is_stream else rng.choice(list(ORDERS)),
        is_torchdatas=rng.random() < 0.4,
        prepared=rng.choice([None, None, "sharded", "dispatched"]),
        workers=2 * (rng.random() < 0.15),
        batch_size=rng.randint(2, 5),
        drop_last=rng.random() < 0.3,
        peeks=rng.random() < 0.15,
    )
    if dataset == "keeps its count" or (dataset == "counting" and recipe.workers):
        # torchdata alone can restore these datasets, and has to take their word.
        is_fit = dataset == "counting" and recipe.order != "counts its passes"
        return replace(recipe, is_torchdatas=is_fit, workers=2 * is_fit)
    if recipe.order == "keeps its position" and recipe.prepared and recipe.workers:
        return replace(recipe, is_torchdatas=False)  # prepare would draw from it
    return recipe


def compare(recipe, rng):
    case, saves = recipe.case(), []
    expected = Job(case, seed=1).run(saves)
    is_same = Job(case, seed=1).run() == expected
    assert all(from_all(is_same)), "the saves changed the run"
    for index in rng.sample(range(len(saves)), 2 if recipe.workers else 4):
        job = Job(case, seed=2)
        if rng.random() < 0.2 and not (
            recipe.workers or recipe.peeks
        ):  # a load in mid-script
            job.run()
            job.log.clear()
        with warnings_logged() as warned:
            warned += job.load(saves[index])
            resumed = job.run()
        outcomes = from_all((resumed == expected[saves[index][-1] :], warned))
        assert all(each == (True, []) for each in outcomes), (index, outcomes)


def sweep(count):
    warnings.simplefilter("ignore")
    for seed in range(FIRST, FIRST + count):
        recipe = draw(seed)
        try:
            compare(recipe, random.Random(seed))
        except Exception as error:
            error.add_note(f"seed {seed}: {recipe}")
            raise


@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("ranks", "count"), [(0, 25), (2, 8)])
def test_a_resumed_run_reads_what_the_uninterrupted_one_does(ranks, count):
    run_ranks(ranks, sweep, count * (30 if LONG else 1), timeout=7000)
