"""From the local tier, with a node lost, every strategy resumes bit for bit."""

import shutil

import pytest
import torch.distributed as dist

from asyncckpt import AsyncCheckpointer, LocalTier
from tests.faults.job import LONG, on_rank_0
from tests.resume.harness import LAST, SAVED_AT, job_of, launches
from tests.resume.test_window import RANKS
from tests.support import pipelines
from tests.support.ranks import run_ranks
from tests.support.staging import window_if
from tests.support.strategies import STRATEGIES
from tests.tier.nodes import served

VARIANTS = [("no", True, False), ("bf16", False, True), ("no", True, True)]
CASES = {
    f"{strategy}-{precision}{'-overlap' * overlap}{'-window' * window}": (
        strategy,
        *variant,
    )
    for number, strategy in enumerate(STRATEGIES)
    for variant in (VARIANTS if LONG else [VARIANTS[number % 3]])
    for precision, overlap, window in [variant]
    if LONG or strategy not in RANKS
}


def tier_in(folder, every=SAVED_AT):
    rank = dist.get_rank() if dist.is_initialized() else 0
    return LocalTier(folder / f"node-{rank}", every)


def first(name, root):
    strategy, precision, overlap, has_window = CASES[name]
    job, folder = job_of(strategy, precision=precision)(seed=0), root / name
    with (
        window_if(has_window) as window,
        job.checkpointer(
            folder / "run", overlap=overlap, local=tier_in(folder), **window
        ) as checkpointer,
    ):
        batches = checkpointer.batches(job.loader, epochs=9)
        job.train(1, batches)
        checkpointer.save(1)
        job.train(SAVED_AT - 1, batches)
        assert checkpointer.maybe_save(SAVED_AT) is None
        steps = job.train(LAST - SAVED_AT, batches)
    job.assert_sharded()
    on_rank_0(shutil.rmtree, folder / "node-0")
    return {"steps": steps, **job.outcome()}


def second(name, root):
    strategy, precision, _, has_window = CASES[name]
    job, folder = job_of(strategy, precision=precision)(seed=5), root / name
    with (
        window_if(has_window) as window,
        job.checkpointer(
            folder / "run", local=tier_in(folder), **window
        ) as checkpointer,
    ):
        found = checkpointer.load()
        assert (found.step, served(found)) == (SAVED_AT, {"node", "peer"})
        steps = job.train(LAST - SAVED_AT, checkpointer.batches(job.loader, epochs=9))
    return {"steps": steps, **job.outcome()}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    def ranks_of(name):
        return RANKS.get(CASES[name][0], 2)

    return launches(request, tmp_path_factory, ranks_of, first, second)


@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_the_one_that_went_on(runs, case):
    went_on, resumed = runs(case)
    assert resumed == went_on


def save_tied_stages(root):
    job = pipelines.Job(pipelines.Plan((2, 2), pp=2, tied=True))
    gathered = {}
    with AsyncCheckpointer(job.source, root / "run", local=tier_in(root, 1)) as saver:
        for step in 1, 2:
            job.step(step)
            gathered[step] = job.gather()
            saver.maybe_save(step)
    return gathered


def load_in_another_layout(root):
    """Return the state from the tier, and then that of the save which has drained."""
    job, gathered = pipelines.Job(pipelines.Plan(data="fsdp", tied=True), seed=1), {}
    with AsyncCheckpointer(job.source, root / "run", local=tier_in(root)) as loader:
        for which in None, 1:
            found = loader.load(which)
            assert ("run" in served(found)) == bool(which)
            gathered[found.step] = job.gather()
    return gathered


def test_a_larger_or_smaller_job_loads_it_in_another_layout(tmp_path):
    expected, _ = run_ranks(2, save_tied_stages, tmp_path)
    for ranks in 3, 1:
        found, *_ = run_ranks(ranks, load_in_another_layout, tmp_path)
        for step, state in expected.items():
            pipelines.assert_same(found[step], state)
