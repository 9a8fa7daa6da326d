"""A mapping as the source: each job resumes in fresh processes, bit for bit."""

from itertools import islice

import pytest

from asyncckpt import (
    AsyncCheckpointer,
    UnsupportedStateError,
    UsageError,
    open_checkpoint,
)
from tests.integrations.mappings import JOBS, local_state, make_job
from tests.support.ranks import run_ranks
from tests.support.tiny import TinyLM

EPOCHS, STOP = 3, 6  # in batches, of which an epoch has 4


def run_and_stop(folder):
    results = {}
    for name in JOBS:
        job, losses = make_job(name, 0), []
        for epoch in range(EPOCHS):
            job.loader.sampler.set_epoch(epoch)
            losses += map(job.step, job.loader)
        results[name] = losses[STOP:], local_state(job)

        job = make_job(name, 0)
        with AsyncCheckpointer(job.source, folder / name) as checkpointer:
            for batch in islice(checkpointer.batches(job.loader, EPOCHS), STOP):
                job.step(batch)
            checkpointer.save(STOP)
            job.step(batch)
            if job.micro_batches > 1:
                with pytest.raises(UsageError, match="accumulation"):
                    checkpointer.save(STOP + 1)
                for part in (job.optimizer, job.source["net"].module):
                    with pytest.raises(UnsupportedStateError, match="engine"):
                        AsyncCheckpointer({"part": part}, folder / name).save(0)
    return results


def resume(folder):
    results = {}
    for name in JOBS:
        job = make_job(name, 1)
        with AsyncCheckpointer(job.source, folder / name) as checkpointer:
            assert checkpointer.load().notes == (), name
            losses = list(map(job.step, checkpointer.batches(job.loader, EPOCHS)))
        results[name] = losses, local_state(job)
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return run_ranks(2, run_and_stop, folder), run_ranks(2, resume, folder), folder


@pytest.mark.parametrize("name", JOBS)
def test_the_resumed_job_ends_as_the_uninterrupted_one(runs, name):
    for whole, resumed in zip(*runs[:2], strict=True):
        assert resumed[name][0] == whole[name][0]
        assert resumed[name][1] == whole[name][1]


@pytest.mark.parametrize("name", [name for name in JOBS if not name.endswith("ddp")])
def test_the_state_really_is_sharded(runs, name):
    whole = sum(param.numel() for param in TinyLM().parameters())
    for rank in runs[1]:
        assert 0 < sum(len(moment) for _, moment in rank[name][1]) < 0.6 * whole


@pytest.mark.parametrize("name", JOBS)
def test_tensors_are_named_after_the_keys_and_no_wrapper(runs, name):
    names = open_checkpoint(runs[2] / name).names()
    weights = {n.removeprefix("net/") for n in names if n.startswith("net/")}
    assert weights == set(TinyLM().state_dict())
    optimizer = "optimizer" if name == "engine_zero3" else "adam"
    assert f"{optimizer}/net/pos.weight/exp_avg" in names
    assert ("adam/group_1/param_0" in names) == ("zero" not in name)
