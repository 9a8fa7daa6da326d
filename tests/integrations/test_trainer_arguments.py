"""What the training arguments mean to the mixin, in one process."""

import gc
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
from transformers import Trainer, TrainerCallback

from asyncckpt import (
    CheckpointNotFoundError,
    MismatchError,
    StorageError,
    UsageError,
    list_checkpoints,
)
from asyncckpt.integrations.transformers import AsyncCheckpointMixin
from asyncckpt.storage import Storage
from tests.integrations.test_migration import run_snippet
from tests.integrations.trainers import (
    StopAt,
    Stopped,
    Stream,
    folders_in,
    make_trainer,
    outcome,
    samples,
    steps_of,
)
from tests.support.accelerators import forget_accelerate

# One process: an epoch is 7 updates.
SHORT = {"max_steps": 6}
BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
}


@pytest.fixture(autouse=True)
def leave_no_global_state():
    with mock.patch.dict(os.environ):
        yield
    gc.unfreeze()
    forget_accelerate()


def steps_in(trainer):
    trainer.checkpointer.wait()
    return [each.step for each in list_checkpoints(trainer.checkpointer.path)]


def stopped(folder, step, **settings):
    trainer = make_trainer(folder, callbacks=[StopAt(step)], **settings)
    with pytest.raises(Stopped):
        trainer.train()
    return trainer


class AtEachSave(TrainerCallback):
    def __init__(self, look):
        self.look, self.seen = look, []

    def on_save(self, args, state, control, **kwargs):
        self.seen.append(self.look())


@pytest.mark.parametrize(
    "settings",
    [
        {"save_total_limit": 1},
        {"save_total_limit": 3},
        {"save_total_limit": 2, "greater_is_better": False},
        {"save_total_limit": 2, "save_strategy": "best"},
        {"save_total_limit": 2, "save_steps": 4},
        {},
    ],
    ids=str,
)
def test_the_same_steps_are_kept_and_the_same_best_is_loaded(tmp_path, settings):
    settings = {**BEST, "max_steps": 12, "scores": (2, 1, 5, 3, 4, 0), **settings}
    theirs = AtEachSave(
        lambda: sorted(int(n.split("-")[1]) for n in folders_in(tmp_path / "plain"))
    )
    plain = make_trainer(tmp_path / "plain", plain=True, callbacks=[theirs], **settings)
    plain.train()
    ours = AtEachSave(lambda: steps_in(trainer))
    trainer = make_trainer(tmp_path / "ours", callbacks=[ours], **settings)
    trainer.train()
    assert ours.seen == theirs.seen
    assert outcome(trainer) == outcome(plain)
    assert trainer.args.save_total_limit == settings.get("save_total_limit")


def test_a_roll_back_keeps_its_own_best_beside_a_better_abandoned_one(tmp_path):
    settings = {**BEST, "max_steps": 10}
    first = stopped(tmp_path, 7, scores=(3, 1, 9), **settings)
    best, middle, _ = list_checkpoints(first.checkpointer.path)
    trainer = make_trainer(
        tmp_path, scores=(3, 1, 0, 0, 0), save_total_limit=1, **settings
    )
    trainer.train(resume_from_checkpoint=middle.path)
    assert trainer.state.best_model_checkpoint == best.path
    assert steps_in(trainer) == [2, 10]


def test_a_moved_run_finds_its_best_and_a_lost_best_is_reported(tmp_path, caplog):
    settings = {**BEST, **SHORT, "scores": (3, 1, 0)}
    stopped(tmp_path / "old", 5, **settings)
    shutil.move(tmp_path / "old", tmp_path / "new")
    trainer = make_trainer(tmp_path / "new", **settings)
    trainer.train(resume_from_checkpoint=True)
    best = list_checkpoints(trainer.checkpointer.path)[0]
    assert (best.step, best.path) == (2, trainer.state.best_model_checkpoint)

    shutil.rmtree(best.path)
    trainer = make_trainer(tmp_path / "new", **settings)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.state.best_model_checkpoint is None
    assert "is gone" in caplog.text


def test_a_damaged_checkpoint_is_passed_over_with_its_trainer_state(tmp_path):
    plain = make_trainer(tmp_path / "plain", plain=True, max_steps=10)
    plain.train()
    newest = list_checkpoints(stopped(tmp_path, 9, max_steps=10).checkpointer.path)[-1]
    next(Path(newest.path).glob("*.safetensors")).unlink()
    trainer = make_trainer(tmp_path, init_seed=1, max_steps=10)
    trainer.train(resume_from_checkpoint=True)
    assert steps_of(trainer).trained == [7, 8, 9, 10]
    assert outcome(trainer) == outcome(plain)


def test_a_url_resumes_into_another_run(tmp_path, moto):
    plain = make_trainer(tmp_path / "plain", plain=True, **SHORT)
    plain.train()
    url, options = moto.fresh_url(), {"storage_options": moto.options}
    stopped(tmp_path, 3, checkpoint_path=url, checkpoint_options=options, **SHORT)
    trainer = make_trainer(tmp_path, init_seed=1, checkpoint_options=options, **SHORT)
    trainer.train(resume_from_checkpoint=url)
    assert outcome(trainer) == outcome(plain)
    assert steps_in(trainer) == [4, 6]


def test_the_manual_moves_a_job_over_from_the_plain_trainer(tmp_path):
    plain = make_trainer(tmp_path / "plain", plain=True, **SHORT)
    plain.train()
    stopped(tmp_path, 3, plain=True, **SHORT)
    new = make_trainer(tmp_path, plain=True, init_seed=1, **SHORT)
    names = run_snippet(
        "From `Trainer`", model=new.model, args=new.args, dataset=samples()
    )
    assert outcome(names["trainer"]) == outcome(plain)
    assert steps_in(names["trainer"]) == [4, 6]


def test_a_finished_job_trains_no_further(tmp_path):
    first = make_trainer(tmp_path, **SHORT)
    first.train()
    again = make_trainer(tmp_path, init_seed=1, **SHORT)
    again.train(resume_from_checkpoint=True)
    assert steps_of(again).trained == []
    assert outcome(again)["weights"] == outcome(first)["weights"]


def test_the_same_trainer_resumes_after_an_exception(tmp_path):
    plain = make_trainer(tmp_path / "plain", plain=True, **SHORT)
    plain.train()
    trainer = stopped(tmp_path, 5, **SHORT)
    trainer.remove_callback(StopAt)
    trainer.train(resume_from_checkpoint=True)
    assert outcome(trainer) == outcome(plain)


class OwnSkip(Trainer):
    def get_resumed_dataloader(self, dataloader, num_batches):
        return super().get_resumed_dataloader(dataloader, num_batches - 1)


@pytest.mark.parametrize(
    "change",
    [
        {"ignore_data_skip": True},
        {"per_device_train_batch_size": 3},
        {"per_device_train_batch_size": 3, "auto_find_batch_size": True},
        {"trainer_class": OwnSkip},
    ],
    ids=["ignore_data_skip", "batch_size", "auto_find_batch_size", "own_skip"],
)
def test_a_changed_job_resumes_as_under_the_plain_trainer(tmp_path, change):
    outcomes = []
    for plain in (True, False):
        stopped(tmp_path / str(plain), 3, plain=plain, max_steps=10)
        trainer = make_trainer(
            tmp_path / str(plain), plain=plain, max_steps=10, **change
        )
        trainer.train(resume_from_checkpoint=True)
        outcomes.append(outcome(trainer))
    assert outcomes[0] == outcomes[1]


def test_an_epoch_that_a_callback_cuts_short_stays_cut_short(tmp_path):
    class Cut(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_epoch_stop = state.global_step == 2

    plain = make_trainer(tmp_path / "plain", plain=True, callbacks=[Cut()])
    plain.train()
    with pytest.raises(Stopped):
        make_trainer(tmp_path, callbacks=[Cut(), StopAt(3)]).train()
    trainer = make_trainer(tmp_path, init_seed=1)
    trainer.train(resume_from_checkpoint=True)
    assert outcome(trainer) == outcome(plain)


def test_save_only_model_saves_no_optimizer(tmp_path, caplog):
    first = stopped(tmp_path, 3, save_only_model=True, **SHORT)
    (saved,) = list_checkpoints(first.checkpointer.path)
    assert {name.partition("/")[0] for name in saved.names()} == {"model", "trainer"}
    with pytest.raises(MismatchError, match="optimizer"):
        make_trainer(tmp_path, **SHORT).train(resume_from_checkpoint=True)
    trainer = make_trainer(tmp_path, save_only_model=True, **SHORT)
    trainer.train(resume_from_checkpoint=True)
    assert steps_of(trainer).trained == [3, 4, 5, 6]
    assert "start afresh" in caplog.text


def test_a_registered_object_is_saved_too(tmp_path):
    class Count(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    for count in (Count(n=5), restored := Count(n=0)):
        trainer = make_trainer(tmp_path, max_steps=2)
        trainer.accelerator.register_for_checkpointing(count)
        trainer.train(resume_from_checkpoint=trainer.has_checkpoint())
    assert restored == {"n": 5}


def test_on_save_and_training_go_on_before_the_commit(tmp_path, monkeypatch):
    release, commit = threading.Event(), Storage.commit

    def held(*args):
        assert release.wait(120)
        commit(*args)

    class Release(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 4:
                seen.append((steps_of(trainer).saved[:], list_checkpoints(path)))
                release.set()

    monkeypatch.setattr(Storage, "commit", held)
    seen, path = [], tmp_path / "run"
    trainer = make_trainer(
        tmp_path, checkpoint_path=path, callbacks=[Release()], **SHORT
    )
    trainer.train()
    assert seen == [([2], [])]
    assert [each.step for each in list_checkpoints(path)] == [2, 4, 6]


def test_train_raises_the_error_of_its_last_save(tmp_path):
    class Block(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            (tmp_path / "run").write_text("in the way")

    trainer = make_trainer(
        tmp_path, checkpoint_path=tmp_path / "run", callbacks=[Block()], max_steps=1
    )
    with pytest.raises(StorageError):
        trainer.train()
    assert steps_of(trainer).saved == [1]


def test_a_resume_from_nothing_is_an_error(tmp_path):
    trainer = make_trainer(tmp_path)
    assert not trainer.has_checkpoint()
    with pytest.raises(ValueError, match="has_checkpoint"):
        trainer.train(resume_from_checkpoint=True)
    with pytest.raises(CheckpointNotFoundError):
        trainer.train(resume_from_checkpoint=tmp_path / "mistyped")
    assert steps_of(trainer).trained == []


def test_a_missing_bucket_is_not_taken_for_a_fresh_start(tmp_path, moto):
    trainer = make_trainer(
        tmp_path,
        checkpoint_path="s3://mistyped/run",
        checkpoint_options={"storage_options": moto.options},
    )
    with pytest.raises(StorageError, match="mistyped"):
        trainer.has_checkpoint()


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"push_to_hub": True}, "hub_strategy='end'"),
        (
            {"push_to_hub": True, "hub_strategy": "end", "checkpoint_path": "out/run"},
            "outside output_dir",
        ),
        ({"save_on_each_node": True}, "shared folder"),
        ({"enable_jit_checkpoint": True}, "preemption_signals"),
        ({"optim": "galore_adamw_layerwise"}, "another optimizer"),
        ({"checkpoint_options": {"keep_last": 1}}, "save_total_limit"),
        ({"checkpoint_options": "overlap"}, "must be a dict"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_once(
    tmp_path, monkeypatch, settings, remedy
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Trainer, "init_hf_repo", lambda _: pytest.fail("made a repo"))
    with pytest.raises(UsageError, match=remedy):
        make_trainer("out", **settings)


def test_uploads_of_checkpoint_folders_and_trials_are_refused(tmp_path, monkeypatch):
    class WandbCallback(TrainerCallback):
        pass

    trainer = make_trainer(tmp_path, callbacks=[WandbCallback()])
    with pytest.raises(UsageError, match="hyperparameter search"):
        trainer.train(trial={})
    monkeypatch.setenv("WANDB_LOG_MODEL", "checkpoint")
    with pytest.raises(UsageError, match="WANDB_LOG_MODEL=false"):
        trainer.train()


def test_the_mixin_must_come_first():
    with pytest.raises(UsageError, match="Put it first"):
        type("Mine", (Trainer, AsyncCheckpointMixin), {})


def test_missing_transformers_gives_the_install_command():
    code = (
        "import sys; sys.modules['transformers'] = None\n"
        "import asyncckpt.integrations.transformers"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install "transformers>=5.27"' in ended.stderr


def labels_trained_on(trainer, **how):
    """The samples that ``train`` used, in their order."""
    rows = []
    trainer.model.register_forward_pre_hook(
        lambda _, __, batch: rows.extend(batch["labels"].tolist()), with_kwargs=True
    )
    trainer.train(**how)
    return rows


@pytest.mark.parametrize("step", [4, 5], ids=["after_a_short_update", "second_epoch"])
@pytest.mark.parametrize(
    "data",
    [
        {"given": {"train_dataset": Stream()}},
        {"accelerator_config": {"use_seedable_sampler": False}},
    ],
    ids=["stream", "unseeded_shuffle"],
)
def test_the_same_global_batch_goes_on_from_the_same_sample(
    tmp_path, caplog, data, step
):
    def make(batch, **more):
        return make_trainer(
            tmp_path,
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=8 // batch,
            max_steps=8,
            save_steps=step,
            **data | more,
        )

    expected = labels_trained_on(make(2, plain=True, save_strategy="no"))
    with pytest.raises(Stopped):
        make(2, callbacks=[StopAt(step)]).train()
    rest = labels_trained_on(make(4, seed=7), resume_from_checkpoint=True)
    first = 28 + (step - 4) * 8
    assert len(rest) == len(expected) - first
    # A new epoch draws its shuffle after dropout, whose draws have changed.
    if step == 5 or "given" in data:
        assert rest == expected[first:]
    assert ("asyncckpt", "WARNING") not in {
        (r.name, r.levelname) for r in caplog.records
    }


def test_another_global_batch_draws_a_warning(tmp_path, caplog):
    stopped(tmp_path, 3, **SHORT)
    trainer = make_trainer(tmp_path, per_device_train_batch_size=3, **SHORT)
    trainer.train(resume_from_checkpoint=True)
    assert "The global batch was 4 at the save and is now 6" in caplog.text
