"""What the mixin makes of the plain Trainer's checkpoints, in one process."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer

from asyncckpt import CheckpointNotFoundError, DamagedCheckpointError
from tests.differential.trainer_recipes import OVERRIDES, draw, keeps_a_file, llama
from tests.integrations.test_trainer_arguments import (
    BEST,
    labels_trained_on,
    leave_no_global_state,  # noqa: F401
    stopped,
)
from tests.integrations.trainers import (
    StopAt,
    Stopped,
    Stream,
    lora,
    make_trainer,
    noisy_collator,
    outcome,
    remove_step_folders,
    steps_of,
)
from tests.runtime.helpers import logged
from tests.support import moe


def resumed(trainer, which=True):
    """Train, and return the warnings but for the one that safetensors always draws."""
    with logged("WARNING") as warnings:
        trainer.train(resume_from_checkpoint=which)
    return [text for text in warnings if "no checksum" not in text]


def upload(folder, moto):
    import fsspec

    url = moto.fresh_url()
    files, path = fsspec.url_to_fs(url, **moto.options)
    for file in filter(lambda each: each.is_file(), folder.rglob("*")):
        files.pipe(f"{path}/{file.relative_to(folder)}", file.read_bytes())
    return url


IN_A_BUCKET = {
    "best_and_callbacks": lambda: {
        **BEST,
        "scores": (5, 1, 2, 3, 4),
        "callbacks": [EarlyStoppingCallback(early_stopping_patience=3)],
        "restore_callback_states_from_checkpoint": True,
        "given": {"data_collator": noisy_collator},
    },
    "own_file": lambda: {
        "trainer_class": keeps_a_file(Trainer, *OVERRIDES[2]),
        "given": {"data_collator": noisy_collator},
    },
    "lora": lambda: {"make_model": lora, "ignore_data_skip": True},
}


@pytest.mark.parametrize(
    "name",
    ["own_file"]
    + [pytest.param(n, marks=pytest.mark.long) for n in ("best_and_callbacks", "lora")],
)
def test_from_a_bucket_it_resumes_as_trainer_does_from_a_disk(tmp_path, moto, name):
    def make(*callbacks, **more):
        settings = IN_A_BUCKET[name]() | more
        settings["callbacks"] = [*settings.get("callbacks", ()), *callbacks]
        return make_trainer(tmp_path, max_steps=10, **settings)

    with pytest.raises(Stopped):
        make(StopAt(5), plain=True).train()
    url, plain = upload(tmp_path, moto), make(plain=True)
    plain.train(resume_from_checkpoint=True)
    expected = outcome(plain)
    remove_step_folders(tmp_path)
    options = {"storage_options": moto.options}
    trainer = make(checkpoint_path=url, checkpoint_options=options)
    assert resumed(trainer, trainer.has_checkpoint()) == []
    assert steps_of(trainer).trained[0] == 5
    assert outcome(trainer) == expected


@pytest.mark.long
@pytest.mark.parametrize("seed", range(16))
def test_so_do_trl_other_optimizers_and_subclasses(tmp_path, moto, seed):
    recipe, base, old = draw(seed), tmp_path / "base", tmp_path / "old"
    llama().save_pretrained(base)
    with pytest.raises(Stopped):
        recipe.trainer(old, base, StopAt(recipe.saved_at), plain=True).train()
    url, plain = upload(old, moto), recipe.trainer(old, base, plain=True)
    plain.train(resume_from_checkpoint=True)
    expected, options = outcome(plain), {"storage_options": moto.options}
    trainer = recipe.trainer(tmp_path / "new", base, checkpoint_options=options)
    trainer.train(resume_from_checkpoint=url)
    assert outcome(trainer)["weights"] == expected["weights"]


def test_the_run_may_be_output_dir_itself(tmp_path):
    stopped(tmp_path, 3, plain=True, max_steps=4)
    trainer = make_trainer(tmp_path, checkpoint_path=tmp_path, max_steps=4)
    assert resumed(trainer) == []
    assert steps_of(trainer).trained == [3, 4]


@pytest.mark.long
def test_a_copy_of_one_resumes_too(tmp_path):
    plain = make_trainer(tmp_path / "old", plain=True, max_steps=4)
    plain.train()
    expected, run = outcome(plain), tmp_path / "run"
    copy = "-m", "asyncckpt", "copy", tmp_path / "old" / "checkpoint-2", run
    subprocess.run([sys.executable, *copy], check=True)
    trainer = make_trainer(tmp_path, checkpoint_path=run, init_seed=1, max_steps=4)
    assert resumed(trainer) == []
    assert outcome(trainer) == expected


def test_experts_are_restored_though_trainer_would_skip_them(tmp_path):
    def make(seed, **more):
        moe.save_qwen3_moe(tmp_path / "model", seed)
        model = partial(moe.from_pretrained, tmp_path / "model")
        return make_trainer(tmp_path, make_model=model, max_steps=4, **more)

    plain = make(0, plain=True)
    plain.train()
    expected, trainer = outcome(plain), make(1)
    assert resumed(trainer, tmp_path / "checkpoint-2") == []
    assert outcome(trainer) == expected


def test_a_model_with_other_weights_is_still_trainers_to_load(tmp_path):
    stopped(tmp_path, 3, plain=True, max_steps=4)
    trainer = make_trainer(tmp_path, max_steps=4)
    trainer.model.register_buffer("added", torch.zeros(1))
    assert resumed(trainer) == []
    assert steps_of(trainer).trained == [3, 4]


def make_with_batch(folder, batch, *, total=8, **more):
    return make_trainer(
        folder,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=total // batch,
        **{"max_steps": 8, "save_steps": 5} | more,
    )


@pytest.mark.parametrize("step", [4, 5], ids=["after_a_short_update", "second_epoch"])
def test_a_stream_goes_on_from_the_same_sample_then_and_later(tmp_path, step):
    make = partial(make_with_batch, tmp_path, given={"train_dataset": Stream()})
    expected = labels_trained_on(make(2, plain=True, save_steps=step))
    shutil.rmtree(tmp_path / "checkpoint-8")
    first = 28 + (step - 4) * 8
    with logged("WARNING") as warnings:
        rest = labels_trained_on(make(4), resume_from_checkpoint=True)
    assert rest == expected[first:]
    assert ["only if the global batch was 8" in text for text in warnings] == [True]

    shutil.rmtree(tmp_path / "_async-checkpoints")
    trainer = make(4, callbacks=[SaveAt(6), StopAt(6)])
    with pytest.raises(Stopped):
        trainer.train(resume_from_checkpoint=True)
    assert labels_trained_on(make(4), resume_from_checkpoint=True) == expected[44:]


class SaveAt(StopAt):
    def on_step_begin(self, args, state, control, **kwargs):
        pass

    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = state.global_step == self.step


UNSEEDED = {"accelerator_config": {"use_seedable_sampler": False}}


@pytest.mark.parametrize(
    ("data", "change", "warning"),
    [
        ({}, {"batch": 8}, None),
        ({}, {"batch": 2, "total": 12}, "repeated or missed. To go on"),
        ({}, {"batch": 2, "total": 12, "ignore_data_skip": True}, None),
        (UNSEEDED, {"batch": 4}, "does not hold the order"),
        ({"given": {"train_dataset": Stream()}}, {"batch": 2}, "starts again"),
    ],
)
def test_what_the_data_loses_is_said_once(tmp_path, data, change, warning):
    make_with_batch(tmp_path, 2, plain=True, max_steps=6, **data).train()
    trainer = make_with_batch(tmp_path, max_steps=6, **data | change)
    warnings = resumed(trainer, tmp_path / "checkpoint-5")
    assert [warning in text for text in warnings] == [True] * bool(warning)


def test_a_folder_that_cannot_be_resumed_is_refused_by_name(tmp_path, moto):
    stopped(tmp_path, 3, plain=True, max_steps=4).save_model(tmp_path / "final")
    options = {"storage_options": moto.options}
    trainer = make_trainer(tmp_path, checkpoint_options=options, max_steps=4)
    with pytest.raises(CheckpointNotFoundError, match=r"no trainer_state\.json"):
        trainer.train(resume_from_checkpoint=tmp_path / "final")
    (tmp_path / "checkpoint-2" / "optimizer.pt").unlink()
    with pytest.raises(DamagedCheckpointError, match=r"optimizer\.pt is missing"):
        trainer.train(resume_from_checkpoint=f"{upload(tmp_path, moto)}/checkpoint-2")
    warnings = resumed(trainer, tmp_path / "checkpoint-2")
    assert "has no optimizer, so the optimizer and the schedule start" in warnings[0]
    (tmp_path / "checkpoint-2" / "latest").write_text("global_step2")
    with pytest.raises(DamagedCheckpointError, match="is missing"):
        trainer.train(resume_from_checkpoint=tmp_path / "checkpoint-2")
