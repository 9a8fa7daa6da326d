"""A job is stopped, resumes in fresh processes, and ends as under plain Trainer."""

import logging
import os
import signal
from pathlib import Path

import pytest
import torch.distributed as dist
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback

from asyncckpt import list_checkpoints
from tests.integrations import trainers
from tests.integrations.trainers import (
    StopAt,
    Stopped,
    Stream,
    make_trainer,
    noisy_collator,
    outcome,
    steps_of,
    zero_config,
)
from tests.support.ranks import run_ranks

BEST = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "scores": (1, 5, 2, 3, 4, 0),
    "save_total_limit": 2,
}
DEEPSPEED_OWN = {
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2}},
}


def seq2seq():
    def t5():
        sizes = {"d_model": 6, "d_kv": 3, "d_ff": 7, "num_layers": 1, "num_heads": 1}
        config = transformers.T5Config(
            vocab_size=trainers.VOCAB, decoder_start_token_id=0, **sizes
        )
        return transformers.T5ForConditionalGeneration(config)

    return {
        "make_model": t5,
        "trainer_class": transformers.Seq2SeqTrainer,
        "arguments_class": transformers.Seq2SeqTrainingArguments,
        "predict_with_generate": True,
        "generation_max_length": 3,
        **BEST,
    }


def sft():
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from trl import SFTConfig, SFTTrainer

    words = models.WordLevel({str(n): n for n in range(trainers.VOCAB)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), pad_token="0", eos_token="1"
    )
    rows = [{"input_ids": row["input_ids"].tolist()} for row in trainers.samples()]
    given = {
        "train_dataset": Dataset.from_list(rows),
        "eval_dataset": None,
        "processing_class": tokenizer,
    }
    return {
        "trainer_class": SFTTrainer,
        "arguments_class": SFTConfig,
        "given": given,
        "bf16": False,
    }


def early_stopping():
    return {
        **BEST,
        "callbacks": [EarlyStoppingCallback(early_stopping_patience=3)],
        "restore_callback_states_from_checkpoint": True,
    }


def noisy(**more):
    return {"given": {"data_collator": noisy_collator}, **more}


# An epoch has 4 updates. Each case: the step that it resumes from, and its settings.
CASES = {
    "mid_epoch": (6, noisy),
    "before_the_short_update": (7, lambda: noisy(save_steps=7)),
    "before_the_evaluation_of_an_epoch": (4, lambda: noisy(eval_strategy="epoch")),
    "after_the_evaluation_of_an_epoch": (
        8,
        lambda: noisy(save_strategy="epoch", eval_strategy="epoch"),
    ),
    "unseeded_shuffle": (
        6,
        lambda: {"accelerator_config": {"use_seedable_sampler": False}},
    ),
    "workers": (
        6,
        lambda: noisy(
            dataloader_num_workers=1, dataloader_multiprocessing_context="fork"
        ),
    ),
    "second_epoch_of_a_stream": (
        6,
        lambda: {"given": {"train_dataset": Stream()}, "max_steps": 11},
    ),
    "plateau": (
        6,
        lambda: {
            **BEST,
            "lr_scheduler_type": "reduce_lr_on_plateau",
            "lr_scheduler_kwargs": {"patience": 1, "mode": "max"},
        },
    ),
    "early_stopping": (8, early_stopping),
    "seq2seq": (6, seq2seq),
    "sft": (6, sft),
    "lora": (6, lambda: {"make_model": trainers.lora, **BEST}),
    "fsdp1": (6, lambda: {"strategy": "fsdp1"}),
    "fsdp2": (6, lambda: {"strategy": "fsdp2", **BEST}),
    "fsdp2_overlap": (
        6,
        lambda: {"strategy": "fsdp2", "checkpoint_options": {"overlap": True}},
    ),
    "zero2_own_optimizer": (
        6,
        lambda: {"strategy": "zero2", "deepspeed": zero_config(2, **DEEPSPEED_OWN)},
    ),
    "zero3_bucket": (6, lambda: {"strategy": "zero3", **BEST}),
    "zero3_lora": (6, lambda: {"strategy": "zero3", "make_model": trainers.lora}),
    "preempted": (None, lambda: noisy(save_strategy="epoch", eval_strategy="epoch")),
    "from_the_plain_trainer": (6, lambda: BEST),
    "from_the_plain_trainer_zero2": (6, lambda: {"strategy": "zero2"}),
}
# Not under FSDP1, where torch's full state dict crashes on a CPU.
SAVED = ("mid_epoch", "fsdp2", "zero3_bucket")


class Terminate(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 2 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)


def ours(name, folder, bucket, *callbacks, **more):
    settings = CASES[name][1]() | more
    settings["callbacks"] = [*settings.get("callbacks", ()), *callbacks]
    if name.endswith("bucket"):
        settings["checkpoint_path"] = bucket[0]
        settings["checkpoint_options"] = {"storage_options": bucket[1]}
    return make_trainer(Path(folder, name), **settings)


def run_and_stop(folder, bucket):
    results = {}
    for name in CASES:
        step, settings = CASES[name]
        oracle = settings()
        if "scores" not in oracle:  # Trainer's own FSDP1 checkpoint crashes on a CPU
            oracle["save_strategy"] = "no"
        plain = make_trainer(Path(folder, name, "plain"), plain=True, **oracle)
        plain.train()
        results[name] = outcome(plain, oracle.get("strategy", "ddp"))
        if name == "preempted":
            options = {"preemption_signals": ["SIGTERM"]}
            trainer = ours(
                name, folder, bucket, Terminate(), checkpoint_options=options
            )
            trainer.train()
            assert trainer.checkpointer.preempted
            assert steps_of(trainer).saved[-1] == trainer.state.global_step < 12
            continue
        is_plain = name.startswith("from_the_plain")
        trainer = ours(name, folder, bucket, StopAt(step + 1), plain=is_plain)
        with pytest.raises(Stopped):
            trainer.train()
    return results


def resume(folder, bucket):
    results, warnings = {}, []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("asyncckpt").addHandler(handler)
    for name in CASES:
        trainer = ours(name, folder, bucket, init_seed=1)
        warnings.clear()
        trainer.train(resume_from_checkpoint=trainer.has_checkpoint())
        results[name] = {
            "outcome": outcome(trainer, CASES[name][1]().get("strategy", "ddp")),
            "trained": steps_of(trainer).trained,
            "best": trainer.state.best_model_checkpoint,
            "warnings": warnings[:],
        }
        if name in SAVED:
            trainer.save_model(Path(folder, name, "final"))
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory, moto):
    folder, bucket = tmp_path_factory.mktemp("runs"), (moto.fresh_url(), moto.options)
    plain = run_ranks(2, run_and_stop, folder, bucket, timeout=280)
    return plain, run_ranks(2, resume, folder, bucket, timeout=280), folder, bucket


pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize("name", CASES)
def test_the_resumed_job_ends_as_the_uninterrupted_one(runs, name):
    for plain, resumed in zip(*runs[:2], strict=True):
        first = resumed[name]["trained"][0]
        assert first == CASES[name][0] + 1 if CASES[name][0] else first > 2
        # A checkpoint holds rank 0's history. In torch 2.9 each rank logs its own norm.
        logs = zip(runs[0][0][name]["log"], plain[name]["log"], strict=True)
        log = [saved if saved["step"] < first else own for saved, own in logs]
        ours, theirs = resumed[name]["outcome"], plain[name] | {"log": log}
        for entries in zip(ours["log"], theirs["log"], strict=True):
            assert entries[0] == entries[1]
        assert ours == theirs
        assert resumed[name]["warnings"] == []


def test_the_patience_counter_carries_over(runs):
    assert runs[1][0]["early_stopping"]["trained"] == [9, 10]


def test_a_bucket_keeps_the_best_and_the_last(runs):
    _, resumed, folder, (url, options) = runs
    best, last = list_checkpoints(url, storage_options=options)
    assert (best.step, last.step) == (4, 12)
    assert best.metadata["eval_score"] == 5
    assert [rank["zero3_bucket"]["best"] for rank in resumed] == [best.path] * 2
    assert trainers.folders_in(folder / "zero3_bucket") == ["final", "plain"]


@pytest.mark.parametrize("name", SAVED)
def test_save_model_writes_what_from_pretrained_opens(runs, name):
    plain, _, folder, _ = runs
    model = transformers.GPT2LMHeadModel.from_pretrained(folder / name / "final")
    weights = {n: p.detach().numpy().tobytes() for n, p in model.named_parameters()}
    assert weights == plain[0][name]["weights"]


def test_the_plain_trainers_folders_stay_and_its_best_is_loaded(runs):
    _, resumed, folder, _ = runs
    folder /= "from_the_plain_trainer"
    assert resumed[0]["from_the_plain_trainer"]["best"] == str(folder / "checkpoint-4")
    assert {"checkpoint-4", "checkpoint-6"} < set(trainers.folders_in(folder))
