"""Each strategy resumes exactly in fresh processes, and loads into the others."""

import os
from itertools import product

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy

from asyncckpt import Best, list_checkpoints, open_checkpoint
from asyncckpt.integrations.lightning import AsyncCheckpoint
from tests.lightning.jobs import (
    PACKAGES,
    Killed,
    kill_at,
    make_trainer,
    module_class,
    our_warnings,
)
from tests.lightning.layouts import STRATEGIES, run
from tests.support.ranks import run_ranks

LONG = bool(os.environ.get("ASYNCCKPT_LONG"))
STOP, END = 7, 12  # An epoch has five steps.
JOBS = list(
    product(STRATEGIES, PACKAGES)
    if LONG
    else zip(STRATEGIES, PACKAGES * 3, strict=True)
)
MOVES = (
    list(product(STRATEGIES, STRATEGIES))
    if LONG
    else [("zero3", "fsdp1"), ("fsdp1", "tp"), ("ddp", "zero2")]
)


def train_and_kill(folder):
    results = {}
    for layout, package in JOBS:
        path, options = folder / package / layout, {"package": package}
        whole = run(layout, max_steps=END, **options)
        stopped = run(layout, max_steps=STOP, **options)
        results[layout, package] = whole.trace, whole.seen["end"], stopped.seen["end"]
        callbacks = [AsyncCheckpoint(path, every=STOP), kill_at(STOP + 1, package)]
        with pytest.raises(Killed):
            run(layout, callbacks=callbacks, **options)
    return results


def resume_from(folder, source, layout, package, name):
    path = list_checkpoints(folder / package / source)[0].path
    callback = AsyncCheckpoint(folder / name / f"{source}-{layout}", every=100)
    module = run(
        layout,
        package=package,
        seed=1,
        max_steps=END,
        callbacks=[callback],
        ckpt_path=path,
    )
    return module.trace, module.seen["start"]


def resume(folder):
    results = {}
    for layout, package in JOBS:
        callback = AsyncCheckpoint(folder / package / layout, every=STOP)
        with our_warnings() as warned:
            module = run(
                layout, package=package, seed=1, max_steps=END, callbacks=[callback]
            )
        results[layout, package] = module.trace, module.seen["end"], warned
    for source, layout in MOVES:
        package = dict(JOBS)[source]
        results[source, layout] = resume_from(folder, source, layout, package, "moved")
    return results


def in_bf16_with_accumulation(folder):
    """DeepSpeed accumulates across epochs, so the first one ends with gradients."""
    options = {"accumulate_grad_batches": 2, "precision": "bf16-true"}
    best = {"keep_best": Best("val_loss"), "keep_last": 99, "every": 99}
    callback = AsyncCheckpoint(folder / "whole", **best)
    whole = run("zero2", max_epochs=2, callbacks=[callback], **options)
    first, exact, *_ = list_checkpoints(folder / "whole")
    ends = []
    for checkpoint in (exact, first):
        given = {"callbacks": [AsyncCheckpoint(folder / str(len(ends)))], **options}
        with our_warnings() as warned:
            module = run(
                "zero2", seed=1, max_epochs=2, ckpt_path=checkpoint.path, **given
            )
        ends.append((module.seen["end"] == whole.seen["end"], len(warned)))
    tested = run("zero2", "validate", seed=1, ckpt_path=first.path, **given)
    return ends, tested.result[0]["val_loss"], first.metadata["val_loss"]


def validate_by_unequal_clocks(folder):
    class Clock(Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer._last_val_time -= 3600 * (trainer.global_rank == 0)

    class Unsynchronised(module_class()):
        def validation_step(self, batch):
            self.log("val_loss", float(-self.global_step), batch_size=2)

    callbacks = [Clock(), AsyncCheckpoint(folder, keep_best=Best("val_loss"))]
    trainer = make_trainer(
        devices=2,
        strategy=DDPStrategy(broadcast_buffers=False),
        max_steps=2,
        val_check_interval={"minutes": 10},
        callbacks=callbacks,
    )
    trainer.fit(Unsynchronised())
    return open_checkpoint(folder, "best").step


def awkward_jobs(folder):
    return in_bf16_with_accumulation(folder), validate_by_unequal_clocks(folder / "c")


def test_pending_gradients_16_bits_and_ranks_that_validate_alone(tmp_path):
    ((ends, loss, saved_loss), best), _ = run_ranks(2, awkward_jobs, tmp_path)
    assert ends == [(True, 0), (False, 1)]
    assert loss == saved_loss
    assert best == 2


def resume_alone(folder):
    return {
        source: resume_from(folder, source, "single", package, "alone")
        for source, package in dict(JOBS).items()
    }


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, long = tmp_path_factory.mktemp("runs"), {"timeout": 900 if LONG else 240}
    before = run_ranks(2, train_and_kill, folder, **long)
    return before, run_ranks(2, resume, folder, **long), folder


def after_stop(trace):
    first = next(n for n, (step, _, *what) in enumerate(trace) if step == STOP)
    return trace[first:]


def samples(*traces):
    """By step, those of all ranks."""
    found = {}
    for trace in traces:
        for step, epoch, kind, *what in after_stop(trace):
            if kind == "batch":
                found.setdefault((step, epoch), set()).update(what[0])
    return found


@pytest.mark.parametrize("job", JOBS, ids="-".join)
def test_the_resumed_job_is_the_uninterrupted_one(runs, job):
    for before, resumed in zip(*runs[:2], strict=True):
        trace, end, _ = before[job]
        assert resumed[job] == (after_stop(trace), end, [])


@pytest.mark.parametrize("move", MOVES, ids="-to-".join)
def test_another_strategy_gets_the_same_state_and_samples(runs, move):
    saved = [rank[move[0], dict(JOBS)[move[0]]] for rank in runs[0]]
    loaded = [rank[move] for rank in runs[1]]
    assert loaded[0][1] == saved[0][2]
    assert samples(*(r[0] for r in loaded)) == samples(*(r[0] for r in saved))


def test_one_device_gets_the_same_state_and_samples(runs):
    for source, (trace, start) in resume_alone(runs[2]).items():
        saved = [rank[source, dict(JOBS)[source]] for rank in runs[0]]
        assert start == saved[0][2], source
        assert samples(trace) == samples(*(rank[0] for rank in saved)), source
