"""Each checkpoint of the mixin holds the tokenizer, as those of ``Trainer`` do."""

import json
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import (
    AutoTokenizer,
    ByT5Tokenizer,
    DataCollatorWithPadding,
    PreTrainedTokenizerFast,
    TrainerCallback,
    WhisperFeatureExtractor,
    WhisperProcessor,
    WhisperTokenizer,
)

from asyncckpt import AsyncCheckpointer, LocalTier, list_checkpoints
from asyncckpt.integrations.transformers.fingerprint import fingerprint
from tests.cli.conftest import cli
from tests.integrations.trainers import (
    StopAt,
    Stopped,
    folders_in,
    gpt2,
    make_trainer,
    remove_step_folders,
    steps_of,
)
from tests.runtime.helpers import logged
from tests.runtime.loop import has
from tests.support.ranks import run_ranks

HUB_TOKEN = "hf_" + "x" * 34


def words(*names):
    return models.WordLevel({name: n for n, name in enumerate(names)}, "?")


def fast(**more):
    backend = Tokenizer(words("?", "</s>", "the", "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="?", eos_token="</s>", **more
    )


def whisper():
    tokenizer = WhisperTokenizer({"a": 0, "<|endoftext|>": 1}, [])
    return WhisperProcessor(WhisperFeatureExtractor(feature_size=4), tokenizer)


def files_in(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def stored(checkpoint):
    return Path(checkpoint.path, "hooks/rank-00000/processing_class")


def job(folder, tokenizer, **settings):
    given = {"processing_class": tokenizer}
    return make_trainer(folder, given=given, **{"max_steps": 4} | settings)


def saves(trainer):
    return list_checkpoints(trainer.checkpointer.path)


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        (lambda: {"processing_class": fast(chat_template="{{ 1 }}")}, {}),
        (lambda: {"processing_class": fast()}, {"save_only_model": True}),
        (lambda: {"processing_class": ByT5Tokenizer()}, {}),
        (lambda: {"processing_class": whisper()}, {}),
        (lambda: {"data_collator": DataCollatorWithPadding(fast())}, {}),
    ],
    ids=["fast", "only-model", "python", "processor", "collator"],
)
def test_the_files_are_those_of_trainer(tmp_path, given, settings):
    for name in ("plain", "ours"):
        trainer = make_trainer(
            tmp_path / name,
            plain=name == "plain",
            given=given(),
            max_steps=2,
            **settings,
        )
        trainer.train()
    expected = {
        name: data
        for name, data in files_in(tmp_path / "plain/checkpoint-2").items()
        if not name.endswith((".pt", ".pth", ".bin", ".safetensors"))
        if not name.startswith(("config", "generation_config", "trainer_state"))
    }
    assert "tokenizer_config.json" in expected
    assert files_in(stored(saves(trainer)[0])) == expected
    assert folders_in(tmp_path / "ours") == ["_async-checkpoints"]


def test_it_is_saved_again_only_after_a_change_and_on_the_training_thread(tmp_path):
    class Changing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            tokenizer("the a", truncation=True, max_length=state.global_step)
            if state.global_step == 3:
                tokenizer.add_tokens(["new"])

    def noting(self, folder):
        calls.append((trainer.state.global_step, threading.current_thread()))
        return save(self, folder)

    tokenizer, calls, save = fast(), [], PreTrainedTokenizerFast.save_pretrained
    trainer = job(tmp_path, tokenizer, save_steps=1, callbacks=[Changing()])
    with mock.patch.object(PreTrainedTokenizerFast, "save_pretrained", noting):
        trainer.train()
    assert calls == [(step, threading.current_thread()) for step in (1, 3)]
    opened = [AutoTokenizer.from_pretrained(stored(each)) for each in saves(trainer)]
    assert [len(each) for each in opened] == [4, 4, 5, 5]


def rename_a_word(tokenizer):
    tokenizer.backend_tokenizer.model = words("?", "</s>", "the", "b")


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (fast, lambda t: t.add_special_tokens({"mask_token": "the"})),
        (fast, lambda t: t.backend_tokenizer.add_tokens(["new"])),
        (fast, lambda t: setattr(t, "chat_template", "{{ 2 }}")),
        (fast, lambda t: setattr(t, "pad_token_id", 1)),
        (fast, lambda t: setattr(t, "model_max_length", 7)),
        (fast, lambda t: setattr(t.backend_tokenizer, "normalizer", normalizers.NFC())),
        (fast, rename_a_word),
        (
            lambda: fast(chat_template={"a": "1"}),
            lambda t: t.chat_template.update(b="2"),
        ),
        (ByT5Tokenizer, lambda t: t.add_tokens(["new"])),
        (whisper, lambda p: p.tokenizer.add_tokens(["new"])),
        (whisper, lambda p: setattr(p.feature_extractor, "hop_length", 3)),
    ],
)
def test_a_change_shows_and_mere_use_does_not(make, change):
    processor = make()
    before = fingerprint(processor)
    getattr(processor, "tokenizer", processor)(["the a", "a"], truncation=True)
    assert fingerprint(processor) == before is not None
    change(processor)
    assert fingerprint(processor) not in (before, None)


def test_one_whose_state_cannot_be_read_is_saved_every_time(tmp_path):
    class Own:
        def save_pretrained(self, folder):
            Path(folder, "step").write_text(str(trainer.state.global_step))

    (trainer := job(tmp_path, Own())).train()
    assert [(stored(each) / "step").read_text() for each in saves(trainer)] == [
        "2",
        "4",
    ]


def test_a_failure_warns_once_and_costs_only_the_tokenizer(tmp_path):
    class Breaking(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                tokenizer.init_kwargs["odd"] = {1}  # JSON has no sets
            elif state.global_step == 4:
                del tokenizer.init_kwargs["odd"]

    tokenizer = fast()
    trainer = job(tmp_path, tokenizer, save_steps=1, callbacks=[Breaking()])
    with logged("WARNING") as warned:
        trainer.train()
    assert len(warned) == 1
    assert has(warned, "from step 2 on lack the", "not JSON serializable")
    assert [stored(each).exists() for each in saves(trainer)] == [
        True,
        False,
        False,
        True,
    ]


def test_credentials_are_left_out(tmp_path):
    tokenizer = fast(
        api_key="sesame",
        source="https://me:sesame@host/path",
        extra={"note": HUB_TOKEN},
        api_token="<api>",
    )
    (trainer := job(tmp_path, tokenizer, max_steps=2)).train()
    everything = b"".join(files_in(tmp_path).values())
    assert b"sesame" not in everything
    assert HUB_TOKEN.encode() not in everything
    folder = stored(saves(trainer)[0])
    config = json.loads((folder / "tokenizer_config.json").read_text())
    assert (config["source"], config["api_token"]) == ("https://host/path", "<api>")
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == tokenizer.get_vocab()


def test_a_credential_that_became_a_token_keeps_the_tokenizer_out(tmp_path):
    trainer = job(tmp_path, fast(use_auth_token=HUB_TOKEN), max_steps=2)
    with logged("WARNING") as warned:
        trainer.train()
    assert has(warned, "tokenizer.json would hold the value of use_auth_token")
    assert HUB_TOKEN not in "".join(warned)
    assert HUB_TOKEN.encode() not in b"".join(files_in(tmp_path).values())
    assert len(saves(trainer)) == 1


def test_a_load_neither_puts_it_back_nor_speaks_of_it(tmp_path):
    job(tmp_path, fast()).train()
    (trainer := job(tmp_path, fast(), max_steps=6)).train(resume_from_checkpoint=True)
    assert steps_of(trainer).trained == [5, 6]
    assert folders_in(tmp_path) == ["_async-checkpoints"]
    with AsyncCheckpointer({"model": gpt2()}, tmp_path / "other") as checkpointer:
        notes = checkpointer.load(trainer.checkpointer.path, strict=False).notes
    assert not has(notes, "hooks")


@pytest.mark.parametrize("name", ["note", "processing_class/note", "processing_class"])
def test_a_resume_gives_back_just_what_the_program_wrote(tmp_path, name):
    class Noting(TrainerCallback):
        def on_save(self, args, state, control, **_):
            path = tmp_path / f"checkpoint-{state.global_step}" / name
            path.parent.mkdir(exist_ok=True)
            path.write_text("mine")

    job(tmp_path, fast(), callbacks=[Noting()]).train()
    written = files_in(tmp_path / "checkpoint-4")
    remove_step_folders(tmp_path)
    job(tmp_path, fast()).train(resume_from_checkpoint=True)
    assert files_in(tmp_path / "checkpoint-4") == written
    assert written[name] == b"mine"


def through_a_tier(root):
    options = {"local": LocalTier(root / f"node-{dist.get_rank()}", 1)}
    settings = {"checkpoint_options": options, "max_steps": 5, "save_steps": 4}
    with logged("WARNING") as warned:
        with pytest.raises(Stopped):
            job(root / "out", fast(), callbacks=[StopAt(3)], **settings).train()
        assert any(root.glob("node-1/**/step-00000003-*/**/tokenizer.json"))
        trainer = job(root / "out", fast(), **settings)
        trainer.train(resume_from_checkpoint=True)
    return steps_of(trainer).trained, warned


def test_it_travels_through_a_local_tier_and_a_copy(tmp_path):
    assert run_ranks(2, through_a_tier, tmp_path) == [([4, 5], [])] * 2
    assert folders_in(tmp_path / "out") == ["_async-checkpoints"]
    run = tmp_path / "out/_async-checkpoints"
    for step in list_checkpoints(run):
        assert [path.name for path in stored(step).parents[1].iterdir()] == [
            "rank-00000"
        ]
    cli("copy", run, tmp_path / "copy")
    shutil.rmtree(run)
    (copy,) = list_checkpoints(tmp_path / "copy")
    assert AutoTokenizer.from_pretrained(stored(copy))("a the")["input_ids"] == [3, 2]
