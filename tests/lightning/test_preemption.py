"""A signal to one rank saves one step on all, and ends the job as in Lightning."""

import os
import signal

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from asyncckpt import list_checkpoints
from asyncckpt.integrations.lightning import AsyncCheckpoint
from tests.lightning.jobs import make_trainer, module_class, weights
from tests.lightning.layouts import run
from tests.support.ranks import run_ranks


class Send(Callback):
    def __init__(self, number, rank=0):
        self.number, self.rank = number, rank

    def on_train_batch_start(self, trainer, *_):
        if (trainer.global_step, trainer.global_rank) == (2, self.rank):
            os.kill(os.getpid(), self.number)


def preempt_and_resume(folder):
    callback = AsyncCheckpoint(folder, every=10**6)
    with pytest.raises(SIGTERMException):
        run("fsdp2", max_epochs=-1, callbacks=[callback, Send(signal.SIGTERM, 1)])
    assert callback.checkpointer.preempted
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    (saved,) = list_checkpoints(folder)
    end = {"max_epochs": -1, "max_steps": saved.step + 3}
    resumed = run("fsdp2", seed=1, callbacks=[AsyncCheckpoint(folder)], **end)
    assert resumed.trace[0][0] == saved.step > 2
    assert resumed.seen["end"] == run("fsdp2", **end).seen["end"]


def test_sigterm_to_one_rank(tmp_path):
    run_ranks(2, preempt_and_resume, tmp_path)


def fit(*callbacks, **options):
    torch.manual_seed(0)
    module = module_class()()
    make_trainer(callbacks=list(callbacks), **options).fit(module)
    return module


def test_under_slurm_the_job_is_requeued_after_the_commit(tmp_path, monkeypatch):
    scontrol, run_path = tmp_path / "scontrol", tmp_path / "run"
    scontrol.write_text(
        f'#!/bin/sh\necho "$@" {run_path}/*/manifest.json > {tmp_path}/called\n'
    )
    scontrol.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    options = {"default_root_dir": tmp_path}
    with pytest.raises(SIGTERMException):
        fit(
            AsyncCheckpoint(run_path),
            Send(signal.SIGUSR1),
            plugins=[SLURMEnvironment()],
            **options,
        )
    (saved,) = list_checkpoints(run_path)
    assert (
        tmp_path / "called"
    ).read_text() == f"requeue 17 {saved.path}/manifest.json\n"
    assert not list(tmp_path.glob("*.ckpt"))
    assert signal.getsignal(signal.SIGUSR1) is signal.SIG_DFL
    assert weights(fit(AsyncCheckpoint(run_path))) == weights(fit())


def test_no_signals_leaves_sigterm_to_lightning(tmp_path):
    with pytest.raises(SIGTERMException):
        fit(AsyncCheckpoint(tmp_path, preemption_signals=()), Send(signal.SIGTERM))
    assert list_checkpoints(tmp_path) == []
