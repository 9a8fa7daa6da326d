"""A checkpoint from another strategy gives a DeepSpeed engine all that it needs."""

import pytest
import torch
from torch import nn

from tests.resume.harness import Job, launches
from tests.support.strategies import TinyLM
from tests.support.versions import is_older


def with_an_empty_weight():
    model = TinyLM()
    # An older ZeRO-1 or ZeRO-2 flattens an empty weight for good.
    shape = [0] if is_older("deepspeed", "0.20") else [0, 4]
    model.unused = nn.Parameter(torch.empty(shape))
    model.register_forward_hook(lambda m, _, loss: loss + m.unused.sum())
    return model


CASES = {
    "fsdp2-zero2": {},
    "fsdp1-zero3": {},
    "ddp-zero1": {"make_model": with_an_empty_weight},
    "ddp-zero2": {"make_model": with_an_empty_weight},
    "ddp-zero3": {"make_model": with_an_empty_weight},
}


def weights_of(job):
    model = job.accelerator.unwrap_model(job.model)
    model._parameters.pop("unused", None)  # DeepSpeed cannot gather it.
    return job.weights()


def move(case, root):
    source, target = case.split("-")
    job = Job(source, **CASES[case])
    job.train(3)
    job.checkpointer(root / case).save(3).result()
    saved = weights_of(job)
    job = Job(target, seed=5, **CASES[case])
    job.checkpointer(root / case).load()
    engine = job.model
    return saved == weights_of(job), engine.global_steps, engine.micro_steps


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    return launches(request, tmp_path_factory, lambda _: 2, move)


@pytest.mark.parametrize("case", CASES)
def test_the_weights_load_and_the_engine_counts_the_updates(case, results):
    assert results(case) == [[(True, 3, 3)] * 2]
