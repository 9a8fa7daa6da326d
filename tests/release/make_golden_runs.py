"""Adds golden runs of the trainers, of a roll-back under keep_best and of a local tier.

``python -m tests.release.make_golden_runs FOLDER``, never over a folder that exists.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from asyncckpt import AsyncCheckpointer, Best, LocalTier
from tests.support.ranks import run_ranks

STOP, END = 7, 12  # Lightning's job has five steps in an epoch.


def lightning(path, seed, last_step):
    """Return what a job with an average does from `STOP` on, or else before it."""
    from lightning.pytorch.callbacks import EMAWeightAveraging

    from asyncckpt.integrations.lightning import AsyncCheckpoint
    from tests.lightning.layouts import run

    callbacks = [EMAWeightAveraging(decay=0.8, use_buffers=False)]
    callbacks += [AsyncCheckpoint(path, every=100)] if path else []
    module = run("ddp", seed=seed, max_steps=last_step, callbacks=callbacks)
    numbers = []
    for step, epoch, _, *what in (each for each in module.trace if each[0] >= STOP):
        numbers += [step, epoch]
        for each in what:
            each = list(each.values()) if isinstance(each, dict) else each
            numbers += each if isinstance(each, list) else [each]
    return numbers + module.net.pos.weight.flatten().tolist()


def trainer(output, path, last_step, seed=0):
    from tests.integrations.test_trainer_tokenizer import fast
    from tests.integrations.trainers import make_trainer

    given = {"processing_class": fast()}
    settings = {"max_steps": last_step, "lr_scheduler_type": "constant"}
    return make_trainer(
        output, given=given, checkpoint_path=path, init_seed=seed, **settings
    )


def counter():
    """Its weight tells which save it is of."""
    return {"model": torch.nn.Linear(1, 1, bias=False)}


def save_as(checkpointer, source, step, value):
    source["model"].weight.data.fill_(value)
    checkpointer.save(step, metadata={"loss": value})


def rolled_back(path):
    """Steps 1 and 2, then from step 1 again to step 3. So step 2 is abandoned."""
    options = {"keep_best": Best("loss"), "keep_last": 9}
    with AsyncCheckpointer(source := counter(), path, **options) as checkpointer:
        save_as(checkpointer, source, 1, 1.0)
        save_as(checkpointer, source, 2, 20.0)
        checkpointer.load(1)
        save_as(checkpointer, source, 3, 3.0)


def tiered(folder):
    """Step 1 is in the run, and step 2 only in the tier."""
    local = LocalTier(folder / "tier", every=1, replicas=0)
    with AsyncCheckpointer(source := counter(), folder / "run", local=local) as handle:
        for step in (1, 2):
            source["model"].weight.data.fill_(step)
            handle.maybe_save(step)
            handle.wait()
    (node,) = (folder / "tier").iterdir()
    (node / "run.txt").unlink()  # The folder's name and this come from the run's path.
    node.rename(folder / "node")
    (folder / "tier").rmdir()


def main(folder):
    folder.mkdir(parents=True)
    rolled_back(folder / "rolled-back")
    tiered(folder / "tiered")
    run_ranks(2, lightning, folder / "lightning", 0, STOP)
    expected = {"lightning": run_ranks(2, lightning, None, 0, END)}
    with tempfile.TemporaryDirectory() as scratch:
        first = trainer(Path(scratch, "first"), f"{scratch}/run", 2)
        first.train()
        shutil.copytree(f"{scratch}/run", folder / "trainer")
        whole = trainer(Path(scratch, "whole"), f"{scratch}/unused", 4)
        whole.train()
        expected["trainer"] = next(whole.model.parameters())[0].tolist()
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
