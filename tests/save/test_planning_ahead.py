"""The first save finds its plan made, though no optimizer had stepped by then."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn, optim

from asyncckpt import AsyncCheckpointer
from asyncckpt.save import plan
from asyncckpt.staging.buffers import pool
from asyncckpt.staging.copies import CopyBatch
from tests.resume.harness import Job
from tests.support.ranks import run_ranks


def is_planned_ahead(checkpointer, step):
    """Whether the first save, after ``step``, made neither a plan nor views."""
    assert pool._warming[1].join(60)
    step()
    with (
        mock.patch.object(plan, "make_plan", wraps=plan.make_plan) as make_plan,
        mock.patch.object(
            CopyBatch, "targets", autospec=True, side_effect=CopyBatch.targets
        ) as targets,
    ):
        checkpointer.save(1).result()
    return not (make_plan.called or targets.called)


@pytest.fixture(autouse=True)
def no_idle_buffer():
    pool.stop_warming()
    pool.clear()


@pytest.mark.parametrize(
    "build",
    [
        optim.AdamW,
        partial(optim.Adam, amsgrad=True, fused=True),
        optim.SGD,
        partial(optim.SGD, momentum=0.9),
        partial(optim.RMSprop, momentum=0.9, centered=True),
        *(optim.NAdam, optim.Adagrad, optim.Adadelta, optim.ASGD, optim.Rprop),
    ],
)
def test_an_optimizers_state_is_foreseen(tmp_path, build):
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model[0].bias.requires_grad_(False)
    optimizer = build(model.parameters())
    source = {"model": model, "optimizer": optimizer}

    def step():
        model(torch.rand(4, 8)).sum().backward()
        optimizer.step()

    with AsyncCheckpointer(source, tmp_path, overlap=True) as checkpointer:
        assert is_planned_ahead(checkpointer, step)


def test_no_state_dict_is_called_before_a_save(tmp_path):
    model, calls = nn.Linear(2, 2), []
    optimizer = optim.AdamW(model.parameters())
    model.register_state_dict_pre_hook(lambda *_: calls.append("model"))
    optimizer.register_state_dict_pre_hook(lambda *_: calls.append("optimizer"))
    source = {"model": model, "optimizer": optimizer, "other": mock.Mock()}
    with AsyncCheckpointer(source, tmp_path):
        assert pool._warming[1].join(60)
    assert not calls
    assert not source["other"].state_dict.called
    assert not optimizer.state


def sharded(path, strategy):
    job = Job(strategy, precision="bf16")
    with job.checkpointer(path, overlap=True) as checkpointer:
        return is_planned_ahead(checkpointer, partial(job.train, 1))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp2", "zero3"])
def test_a_sharded_optimizers_state_is_foreseen(tmp_path, strategy):
    assert all(run_ranks(2, sharded, tmp_path, strategy))
