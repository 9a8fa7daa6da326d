"""An export writes the tokenizer that its checkpoint carries."""

import os
from pathlib import Path

import pytest
import torch

from asyncckpt import DamagedCheckpointError, UsageError, export, open_checkpoint
from asyncckpt.format import hashes
from asyncckpt.format.manifest import Attachment
from tests.exporting.helpers import gpt2, names_in, rewrite_manifest, saved
from tests.exporting.test_files import Odd, keys_under

FILES = {
    "tokenizer.json": b"{}",
    "empty.txt": b"",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
}


def with_files(run, files, seed=0, under="hooks/rank-00000/processing_class/"):
    checkpoint, listed = saved(Odd(seed), run, step=seed), []
    for name, data in files.items():
        path = Path(checkpoint.path, under + name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        digests = hashes.block_digests(memoryview(data), hashes.BLOCK_BYTES)
        listed.append(Attachment(under + name, len(data), digests))
    rewrite_manifest(checkpoint, lambda _: {"attachments": listed})
    return checkpoint


def beside_weights(folder):
    files = (
        p for p in folder.rglob("*") if p.is_file() and "safetensors" not in p.name
    )
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_the_newest_ones_files_go_beside_the_weights(tmp_path, moto):
    older = with_files(tmp_path / "a", {"vocab.txt": b"older"})
    newest = with_files(tmp_path / "b", FILES, seed=1)
    written = export([newest, older], tmp_path / "out")
    assert beside_weights(tmp_path / "out") == FILES
    assert written == [str(tmp_path / "out" / n) for n in (*FILES, "model.safetensors")]
    export(newest, url := moto.fresh_url(), storage_options=moto.options)
    assert keys_under(moto, url).keys() == set(map(os.path.basename, written))


@pytest.mark.parametrize(
    "under", ["hooks/rank-00000/", "hooks/rank-00001/processing_class/"]
)
def test_other_attached_files_do_not(tmp_path, under):
    export(with_files(tmp_path / "run", FILES, under=under), tmp_path / "out")
    assert names_in(tmp_path / "out") == ["model.safetensors"]


def test_they_are_checked(tmp_path):
    checkpoint = with_files(tmp_path / "run", FILES)
    next(Path(checkpoint.path).rglob("tokenizer.json")).write_bytes(b"[]")
    with pytest.raises(DamagedCheckpointError, match=r"tokenizer\.json does not match"):
        export(checkpoint, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "added_tokens.json", "additional_chat_templates/x.jinja"]
)
def test_another_tokenizer_in_the_target_stays_until_overwrite(tmp_path, name, caplog):
    checkpoint, out = with_files(tmp_path / "run", FILES), tmp_path / "out"
    (out / name).parent.mkdir(parents=True)
    (out / name).write_bytes(b"[]")
    (out / "README.md").write_bytes(b"mine")
    export(checkpoint, out)
    assert beside_weights(out) == {name: b"[]", "README.md": b"mine"}
    assert f"holds {name} of another tokenizer" in caplog.text
    export(checkpoint, out, overwrite=True)
    assert beside_weights(out) == FILES | {"README.md": b"mine"}


@pytest.mark.parametrize(
    ("written", "removed"),
    [
        ("preprocessor_config.json", ()),
        ("tokenizer.json", ("vocab.json", "chat_template.jinja")),
        ("processor_config.json", ("preprocessor_config.json", "chat_template.json")),
    ],
)
def test_overwrite_removes_only_what_the_files_supersede(
    tmp_path, caplog, written, removed
):
    names = "tokenizer.json vocab.json chat_template.jinja preprocessor_config.json"
    names += " processor_config.json label_vocab.json normalizer.json dict.txt"
    names += " chat_template.json"
    (out := tmp_path / "out").mkdir()
    for name in names.split():
        (out / name).write_bytes(b"old")
    export(with_files(tmp_path / "run", {written: b"new"}), out, overwrite=True)
    kept = {name: b"old" for name in names.split() if name not in removed}
    assert beside_weights(out) == kept | {written: b"new"}
    assert all(name in caplog.text for name in removed)
    assert ("was removed" in caplog.text) == bool(removed)


@pytest.mark.parametrize("overwrite", [False, True])
def test_an_old_processor_that_hides_the_new_settings_is_named(
    tmp_path, caplog, overwrite
):
    (out := tmp_path / "out").mkdir()
    (out / "processor_config.json").write_bytes(b"{}")
    checkpoint = with_files(tmp_path / "run", {"preprocessor_config.json": b"{}"})
    export(checkpoint, out, overwrite=overwrite)
    assert "processor_config.json stays, and a load prefers" in caplog.text


def test_the_same_tokenizer_does_not_take_it(tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "tokenizer.json").write_bytes(FILES["tokenizer.json"])
    export(with_files(tmp_path / "run", FILES), out)
    assert beside_weights(out) == FILES


def test_no_name_reaches_outside_or_stands_for_the_model(tmp_path, caplog):
    names = "model.safetensors", "adapter_config.json", "config.json/x", "vocab.txt"
    checkpoint = with_files(tmp_path / "run", dict.fromkeys(names, b"x"))
    export(checkpoint, tmp_path / "out")
    assert names_in(tmp_path / "out") == ["model.safetensors", "vocab.txt"]
    assert "Left out the tokenizer's model.safetensors" in caplog.text

    manifest = Path(checkpoint.path, "manifest.json")
    body = manifest.read_bytes()[48:].replace(b"vocab.txt", b"../escaped")
    manifest.write_bytes(b'{"asyncckpt":"%s",%s' % (hashes.digest(body).encode(), body))
    with pytest.raises(DamagedCheckpointError, match="invalid file name"):
        export(checkpoint.path, tmp_path / "second")

    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "out/additional_chat_templates").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(UsageError, match="is a link"):
        export(with_files(tmp_path / "b", FILES), tmp_path / "out", overwrite=True)
    assert names_in(tmp_path) == ["b", "elsewhere", "out", "run"]
    assert names_in(tmp_path / "elsewhere") == []


def tiny_tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    inner = Tokenizer(models.WordLevel({f"w{n}": n for n in range(53)}, "w0"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="w0", eos_token="w0", pad_token="w0"
    )
    tokenizer.chat_template = {"default": "w1", "tools": "w2"}
    return tokenizer


@pytest.mark.parametrize("is_plain", [False, True])
def test_pipeline_needs_nothing_but_the_export_of_a_trainers_best(tmp_path, is_plain):
    import transformers

    from asyncckpt.integrations.transformers import AsyncCheckpointTrainer

    scores = iter([0.1, 0.2, 0.9, 0.3])
    rows = [{"input_ids": r, "labels": r} for r in torch.arange(1, 49).view(8, 6)]
    arguments = transformers.TrainingArguments(
        tmp_path / "run",
        max_steps=4,
        learning_rate=0.05,
        eval_strategy="steps",
        eval_steps=1,
        save_steps=1,
        metric_for_best_model="score",
        load_best_model_at_end=True,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model, tokenizer = gpt2(), tiny_tokenizer()
    (transformers.Trainer if is_plain else AsyncCheckpointTrainer)(
        model,
        arguments,
        train_dataset=rows,
        eval_dataset=rows,
        processing_class=tokenizer,
        compute_metrics=lambda _: {"score": next(scores)},
    ).train()
    run = tmp_path / ("run" if is_plain else "run/_async-checkpoints")
    best = open_checkpoint(run, "best")
    assert best.step == 3
    export(best, tmp_path / "out")
    ours = transformers.pipeline("text-generation", str(tmp_path / "out"))
    live = transformers.pipeline("text-generation", model.eval(), tokenizer=tokenizer)
    options = {"max_new_tokens": 5, "do_sample": False}
    assert ours("w3 w4", **options) == live("w3 w4", **options)
    assert torch.equal(ours.model.lm_head.weight, model.lm_head.weight)
    assert ours.tokenizer.chat_template == tokenizer.chat_template
    export(best, tmp_path / "mean", last=3)
    assert beside_weights(tmp_path / "mean") == beside_weights(tmp_path / "out")


def test_a_save_pretrained_folder_gives_its_tokenizer_and_no_more(tmp_path, caplog):
    source, out = tmp_path / "source", tmp_path / "out"
    gpt2().save_pretrained(source)
    tiny_tokenizer().save_pretrained(source)
    expected = beside_weights(source)
    (source / "notes.txt").write_text("mine")
    export(source, out)
    found = beside_weights(out)
    assert found.keys() == expected.keys()
    assert found["tokenizer.json"] == expected["tokenizer.json"]

    (source / "vocab.txt").symlink_to(source / "notes.txt")
    export(source, tmp_path / "linked")
    assert not (tmp_path / "linked/tokenizer.json").exists()
    assert "vocab.txt in" in caplog.text
