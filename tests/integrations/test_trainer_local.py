"""The mixin with a local tier: it resumes a few steps back, and ends as ``Trainer``."""

import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from transformers import Trainer, TrainerCallback

from asyncckpt import LocalTier, StorageError
from asyncckpt.runtime.process import process
from asyncckpt.storage import Storage
from tests.faults.job import LONG, from_all, on_rank_0
from tests.integrations.trainers import (
    StopAt,
    Stopped,
    folders_in,
    make_trainer,
    outcome,
    steps_of,
)
from tests.runtime.helpers import logged, steps_in
from tests.runtime.loop import has
from tests.support.ranks import run_ranks
from tests.tier.nodes import is_tier, run_held

BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "scores": (3, 9, 1, 2),
    "save_total_limit": 1,
    "max_steps": 8,
}


class Counting(Trainer):
    """Keeps state of its own in each checkpoint's folder."""

    count = 0

    def training_step(self, *args, **kwargs):
        self.count += 1
        return super().training_step(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, folder):
        super()._save_optimizer_and_scheduler(folder)
        if self.is_world_process_zero():
            Path(folder, "count").write_text(str(self.count))

    def _load_optimizer_and_scheduler(self, folder):
        super()._load_optimizer_and_scheduler(folder)
        if folder:
            from_all(None)
            self.count = int(Path(folder, "count").read_text())


def with_tier(root, **arguments):
    process.runs.clear()
    tier = LocalTier(
        root / f"node-{dist.get_rank() if dist.is_initialized() else 0}", 1
    )
    return make_trainer(root / "out", checkpoint_options={"local": tier}, **arguments)


def never_arriving(step):
    commit = Storage.commit

    def losing(storage, name, data):
        if not is_tier(storage) and name.startswith(f"step-{step:08d}"):
            raise StorageError("killed")
        commit(storage, name, data)

    return mock.patch.object(Storage, "commit", losing)


def lose_a_node(root, strategy):
    arguments = {"strategy": strategy, "trainer_class": Counting, "max_steps": 9}
    arguments |= {"save_steps": 4, "save_total_limit": 2}
    plain = make_trainer(
        root / "plain", plain=True, **arguments | {"save_strategy": "no"}
    )
    plain.train()
    expected = outcome(plain, strategy), plain.count
    with pytest.raises(Stopped):
        with_tier(root, callbacks=[StopAt(7)], **arguments).train()
    assert on_rank_0(steps_in, root / "out/_async-checkpoints") == [1, 4]
    assert folders_in(root / "out") == [
        "_async-checkpoints",
        "checkpoint-1",
        "checkpoint-4",
    ]
    on_rank_0(shutil.rmtree, root / "node-0")
    trainer = with_tier(root, init_seed=1, **arguments)
    trainer.train(resume_from_checkpoint=trainer.has_checkpoint())
    assert steps_of(trainer).trained == [8, 9]
    assert (outcome(trainer, strategy), trainer.count) == expected
    assert on_rank_0(steps_in, trainer.checkpointer.path) == [8, 9]
    assert on_rank_0(folders_in, root / "out")[1:] == ["checkpoint-8", "checkpoint-9"]


@pytest.mark.parametrize(
    "strategy", ["fsdp2", *["ddp", "fsdp1", "zero2", "zero3"] * LONG]
)
def test_it_goes_on_from_a_peer_with_what_a_subclass_saved(tmp_path, strategy):
    run_ranks(2, lose_a_node, tmp_path, strategy)


@pytest.mark.parametrize("stop", [4, 5])
@pytest.mark.parametrize("arrives", [True, False])
def test_a_best_model_that_was_draining_counts_if_it_arrived(tmp_path, stop, arrives):
    with nullcontext() if arrives else never_arriving(4), pytest.raises(Stopped):
        with_tier(tmp_path, callbacks=[StopAt(stop)], **BEST).train()
    trainer = with_tier(tmp_path, **BEST)
    with logged() as lines:
        trainer.train(resume_from_checkpoint=True)
    best = (9, 4) if arrives else (3, 2)
    assert steps_of(trainer).trained[0] == stop + 1
    assert (trainer.state.best_metric, trainer.state.best_global_step) == best
    assert has(lines[-1:], f"Loaded step {best[1]}")
    assert has(lines, "Step 4 had the best metric", "never reached") != arrives
    assert steps_in(trainer.checkpointer.path) == [best[1], 8]


def test_a_last_save_that_never_arrived_is_made_with_no_step_left(tmp_path):
    arguments = {"max_steps": 8, "save_steps": 4, "trainer_class": Counting}
    with never_arriving(8), pytest.raises(StorageError):
        (first := with_tier(tmp_path, **arguments)).train()
    trainer = with_tier(tmp_path, init_seed=1, **arguments)
    trainer.train(resume_from_checkpoint=True)
    assert steps_of(trainer).trained == []
    assert steps_in(trainer.checkpointer.path) == [1, 4, 8]
    shutil.rmtree(tmp_path / "node-0")
    again = with_tier(tmp_path, init_seed=2, **arguments)
    again.train(resume_from_checkpoint=True)
    assert (outcome(again)["weights"], again.count) == (
        outcome(first)["weights"],
        first.count,
    )


def test_a_slow_save_keeps_the_files_that_later_saves_delete(tmp_path):
    class Tidy(TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            if state.global_step == 3:
                shutil.rmtree(tmp_path / "out/checkpoint-1")
                go_on.set()

    arguments = {"max_steps": 4, "save_strategy": "no", "trainer_class": Counting}
    with run_held() as go_on:
        with_tier(tmp_path, callbacks=[Tidy()], **arguments).train()
    (count,) = tmp_path.glob("out/_async-checkpoints/step-00000001-*/hooks/*/count")
    assert count.read_text() == "2"
    assert folders_in(tmp_path / "out") == ["_async-checkpoints", "checkpoint-4"]
    assert steps_in(tmp_path / "out/_async-checkpoints") == [1, 4]
