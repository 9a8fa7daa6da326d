"""Through a window, every strategy resumes bit for bit, and stages are still joined."""

from pathlib import Path

import pytest
import torch.distributed as dist

from asyncckpt import AsyncCheckpointer
from tests.faults.job import LONG
from tests.resume.harness import LAST, SAVED_AT, job_of, launches, second_run
from tests.support import pipelines
from tests.support.ranks import run_ranks
from tests.support.staging import tiny_window
from tests.support.strategies import STRATEGIES

RANKS = {"fsdp1_hybrid": 4, "hsdp": 4, "fsdp2_tp": 4}
CASES = {
    f"{strategy}-{precision}{'-overlap' * overlap}": (strategy, precision, overlap)
    for strategy in STRATEGIES
    for precision, overlap in (("no", True), ("bf16", False))
    if LONG or strategy not in RANKS
}


def first(name, root):
    strategy, precision, overlap = CASES[name]
    job = job_of(strategy, precision=precision)(seed=0)
    with (
        tiny_window() as window,
        job.checkpointer(root / name, overlap=overlap, **window) as checkpointer,
    ):
        batches = checkpointer.batches(job.loader, epochs=9)
        job.train(SAVED_AT, batches)
        pending = checkpointer.save(SAVED_AT)
        steps = job.train(LAST - SAVED_AT, batches)
    job.assert_sharded()
    sizes = [
        f.stat().st_size for f in Path(pending.result().path).glob("*.safetensors")
    ]
    assert max(sizes) <= window["host_memory"] // 2
    return {"steps": steps, **job.outcome()}


def second(name, root):
    strategy, precision, _ = CASES[name]
    with tiny_window() as window:
        make_job = job_of(strategy, precision=precision)
        return second_run(make_job, root / name, **window)[1]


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
    """Each rank in turn has a window, and the other holds its whole share."""
    job = pipelines.Job(pipelines.Plan((2, 2), pp=2, tied=True))
    job.step(0)
    expected, sizes = job.gather(), []
    for windowed in ([], [0], [1], [0, 1]):
        with tiny_window() as window:
            options = window if dist.get_rank() in windowed else {}
            path = root / str(windowed)
            with AsyncCheckpointer(job.source, path, **options) as checkpointer:
                sizes.append(checkpointer.save(1).result().nbytes)
            other = pipelines.Job(pipelines.Plan(data="fsdp", tied=True), seed=1)
            with AsyncCheckpointer(other.source, path, **options) as checkpointer:
                checkpointer.load()
        pipelines.assert_same(other.gather(), expected)
    return sizes


def test_a_tie_across_stages_is_stored_once_whichever_has_a_window(tmp_path):
    sizes, _ = run_ranks(2, save_tied_stages, tmp_path)
    assert len(set(sizes)) == 1
