"""Loads into a job that has trained and evaluated, and so holds gathered copies."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

from asyncckpt import Best, MismatchError, UsageError
from tests.resume.harness import held_in_flight, job_of, launches
from tests.support.strategies import TinyLM


def fsdp1(sharding):
    def make():
        return FullyShardedDataParallel(
            TinyLM(), sharding_strategy=sharding, use_orig_params=True, device_id="cpu"
        )

    return job_of("fsdp1", make_model=make)


JOBS = {
    **{s: job_of(s) for s in ("ddp", "fsdp1", "fsdp1_flat", "fsdp2", "zero3")},
    **{f"{s}-bf16": job_of(s, precision="bf16") for s in ("fsdp1", "zero0", "zero2")},
    "fsdp1-keeps-gathered": fsdp1(ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1-unsharded": fsdp1(ShardingStrategy.NO_SHARD),
    "zero3-frozen-hpz": job_of(
        "zero3", freeze=True, zero={"zero_hpz_partition_size": 2}
    ),
}
FENCED = ("ddp", "fsdp1", "fsdp1_flat", "fsdp2", "fsdp1-unsharded")
RESIZED = ("ddp", "fsdp1", "fsdp2", "zero3")


def state(job):
    return job.weights(), job.moments()


def go_back(name, root):
    job = JOBS[name](seed=0)
    with job.checkpointer(root / name, keep_best=Best("loss"), keep_last=9) as saver:
        batches = saver.batches(job.loader)
        job.train(2, batches)
        best = job.evaluate()
        saver.save(2, metadata={"loss": 1})  # with the gathered copies still there
        went_on = job.train(2, batches), state(job)
        assert job.evaluate() != best
        saver.save(4, metadata={"loss": 2})
        assert saver.load("best").step == 2
        assert job.evaluate() == best
        assert (job.train(2, batches), state(job)) == went_on
    other = JOBS[name](seed=1)
    other.train(1)
    moments = other.moments()
    assert other.evaluate() != best
    other.checkpointer(root / "elsewhere").load(root / name, only=["model"])
    assert other.evaluate() == (
        job.checkpointer(root / name).load(4) and job.evaluate()
    )
    assert (other.weights(), other.moments()) == (job.weights(), moments)
    return True


def bypass_the_fence(name, root):
    if name not in FENCED:
        return None
    job = JOBS[name](seed=0)
    job.train(1)
    checkpointer = job.checkpointer(root / f"{name}-fenced", overlap=True)
    with held_in_flight(), torch.no_grad():
        pending = checkpointer.save(1)
        for param in job.model.parameters():
            param.clamp_(-0.1, 0.1)
    with pytest.raises(UsageError, match="changed after save") as caught:
        pending.result()
    assert checkpointer.load() is None
    return str(caught.value)


class Changed(TinyLM):
    """It lost a block, gained a layer and resized the MLP."""

    def __init__(self):
        super().__init__(hidden=31, depth=1)
        self.gained = nn.Parameter(torch.rand(5))

    def forward(self, tokens):
        return super().forward(tokens) + self.gained.square().sum()


def load_into_another_model(name, root):
    if name not in RESIZED:
        return None
    source = JOBS[name](seed=2)
    source.checkpointer(root / name).load()
    saved = source.weights() | source.moments()
    job = JOBS[name](seed=3, make_model=Changed)
    job.train(1)
    before, random_state = state(job), torch.get_rng_state()
    checkpointer = job.checkpointer(root / name)
    with pytest.raises(MismatchError) as caught:
        checkpointer.load()
    assert state(job) == before
    assert torch.equal(torch.get_rng_state(), random_state)
    notes = checkpointer.load(strict=False).notes
    for key, value in job.weights().items():
        fits = saved.get(key, [None])[0] == value[0]
        assert value == (saved if fits else before[0])[key], key
    if name in ("ddp", "fsdp2"):  # the others' gathers need state for every weight
        assert job.moments()["embed.weight/exp_avg"] == saved["embed.weight/exp_avg"]
    job.train(1)
    return str(caught.value), "\n".join(notes)


def everything(name, root):
    steps = go_back, bypass_the_fence, load_into_another_model
    return {step.__name__: step(name, root) for step in steps}


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    results = launches(request, tmp_path_factory, lambda _: 2, everything)
    return lambda case, step: [of_rank[step.__name__] for of_rank in results(case)[0]]


@pytest.mark.parametrize("case", JOBS)
def test_the_best_step_or_another_runs_weights_take_effect_at_once(runs, case):
    assert runs(case, go_back) == [True, True]


@pytest.mark.parametrize("case", FENCED)
def test_a_change_that_bypasses_the_fence_fails_the_save(runs, case):
    assert all("model/embed.weight" in text for text in runs(case, bypass_the_fence))


@pytest.mark.parametrize("case", RESIZED)
def test_a_mismatch_lists_names_and_shapes(runs, case):
    for error_and_notes in runs(case, load_into_another_model):
        for text in error_and_notes:
            assert "model/gained [5]" in text
            assert "model/blocks.1.qkv.weight [39, 13]" in text
            assert "up.weight is [29, 13] in the checkpoint, [31, 13] here" in text
