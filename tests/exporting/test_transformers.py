"""Exports of transformers models, against their own ``save_pretrained``."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GPT2LMHeadModel

from asyncckpt import UnsupportedStateError
from asyncckpt.exporting.pipeline import export
from tests.exporting.helpers import (
    TOKENS,
    gpt2,
    logits,
    names_in,
    read_json,
    saved,
    scramble,
)

SMALL = {
    "vocab_size": 53,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def llama():
    config = transformers.LlamaConfig(**SMALL)
    return transformers.LlamaForCausalLM(config).bfloat16()


def t5():
    config = transformers.T5Config(
        vocab_size=53, d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2
    )
    return transformers.T5ForConditionalGeneration(config)


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))


def llava():
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            **SMALL, image_size=8, patch_size=4
        ),
        text_config=transformers.LlamaConfig(**SMALL),
        image_token_index=52,
    )
    return transformers.LlavaForConditionalGeneration(config)


def mixtral():
    config = transformers.MixtralConfig(
        **SMALL, num_key_value_heads=2, num_local_experts=3
    )
    return transformers.MixtralForCausalLM(config)


def reloaded(model, folder):
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return loaded


@pytest.mark.parametrize("build", [gpt2, llama, t5, bert, llava])
def test_the_files_are_those_of_save_pretrained(build, tmp_path):
    model, ours, theirs = scramble(build()), tmp_path / "ours", tmp_path / "theirs"
    export(saved(model, tmp_path / "run"), ours)
    model.save_pretrained(theirs)
    assert names_in(ours) == names_in(theirs)
    for config in theirs.glob("*.json"):
        assert read_json(ours / config.name) == read_json(config)
    weights = [load_file(folder / "model.safetensors") for folder in (ours, theirs)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    inputs = {"decoder_input_ids": TOKENS} if build is t5 else {}
    expected = logits(reloaded(model, theirs), **inputs)
    assert torch.equal(logits(reloaded(model, ours), **inputs), expected)


def test_fused_experts_load_again_with_a_word_about_their_layout(tmp_path, caplog):
    model = scramble(mixtral())
    export(saved(model, tmp_path / "run"), tmp_path / "out")
    assert torch.equal(logits(reloaded(model, tmp_path / "out")), logits(model))
    assert "save_original_format=False" in caplog.text


def test_weights_that_a_load_would_convert_twice_are_refused(tmp_path, monkeypatch):
    from transformers import conversion_mapping
    from transformers.core_model_loading import Transpose, WeightConverter

    def mapping(*_, **__):
        return [WeightConverter("c_proj.weight", "c_proj.weight", [Transpose(0, 1)])]

    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", mapping)
    with pytest.raises(UnsupportedStateError, match=r"c_proj\.weight.* a second time"):
        export(saved(gpt2(), tmp_path / "run"), tmp_path / "out")
    export(tmp_path / "run", tmp_path / "out", original_format=True)
    found = load_file(tmp_path / "out/model.safetensors")
    name = "transformer.h.0.mlp.c_proj.weight"
    assert torch.equal(found[name], gpt2().state_dict()[name].T)


def test_shards_in_another_dtype_load_in_that_dtype(tmp_path):
    model = gpt2()
    checkpoint = saved(model, tmp_path / "run")
    export(checkpoint, tmp_path / "out", dtype="bfloat16", max_shard_size="3KB")
    assert "model.safetensors.index.json" in names_in(tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(logits(loaded), logits(model.bfloat16()))


def test_modules_that_need_float32_keep_it(tmp_path):
    export(saved(t5(), tmp_path / "run"), tmp_path / "out", dtype="float16")
    weights = load_file(tmp_path / "out/model.safetensors")
    wide = {name for name, weight in weights.items() if weight.dtype == torch.float32}
    assert wide == {name for name in weights if name.endswith(".wo.weight")} != set()


@pytest.mark.parametrize("config_ties", [False, True])
def test_ties_follow_the_weights_where_the_config_disagrees(tmp_path, config_ties):
    model = gpt2(tie_word_embeddings=config_ties)
    embedding = model.transformer.wte.weight
    model.lm_head.weight = (
        torch.nn.Parameter(embedding * 2) if config_ties else embedding
    )
    export(saved(model, tmp_path / "run"), tmp_path / "out")
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert torch.equal(logits(loaded), logits(model))


def test_a_config_is_read_again_only_when_it_has_changed(tmp_path, monkeypatch):
    model, reads = llava(), []
    read = type(model.config).to_json_string

    def counted(config, *args, **kwargs):
        reads.append(config)
        return read(config, *args, **kwargs)

    monkeypatch.setattr(type(model.config), "to_json_string", counted)
    saved(model, tmp_path / "run", 1)
    reads.clear()
    saved(model, tmp_path / "run", 2)
    assert not reads
    model.config.text_config.rope_parameters["rope_theta"] = 123.0
    export(saved(model, tmp_path / "run", 3), tmp_path / "a")
    text = read_json(tmp_path / "a/config.json")["text_config"]
    assert text["rope_parameters"]["rope_theta"] == 123.0
    model.generation_config.max_new_tokens = 7
    export(saved(model, tmp_path / "run", 4), tmp_path / "b")
    assert read_json(tmp_path / "b/generation_config.json")["max_new_tokens"] == 7


def test_credentials_in_a_config_never_reach_the_manifest(tmp_path):
    model = gpt2()
    kept = {"label2id": {"password": 0, "token": 1}, "image_token": "<image>"}
    model.config.update(
        {
            "token": "hunter2",
            "nested": {"api_key": "hunter2", "storage_options": {"key": "hunter2"}},
            "data": "https://me:hunter2@example.org/a.json?sig=hunter2",
            "note": "use hf_" + "hunter2" * 5,
            **kept,
        }
    )
    checkpoint = saved(model, tmp_path / "run")
    assert b"hunter2" not in Path(checkpoint.path, "manifest.json").read_bytes()
    export(checkpoint, tmp_path / "out")
    config = read_json(tmp_path / "out/config.json")
    assert config["data"] == "https://example.org/a.json"
    assert {key: config[key] for key in kept} == kept


@pytest.mark.parametrize("value", [object(), "\udc80"])
def test_a_config_that_cannot_be_read_fails_the_export_not_the_save(tmp_path, value):
    model = gpt2()
    model.config.odd = value
    checkpoint = saved(model, tmp_path / "run")
    with pytest.raises(UnsupportedStateError, match="reading its config raised"):
        export(checkpoint, tmp_path / "out")


def test_an_infinite_setting_survives(tmp_path):
    model = gpt2(limit=float("inf"))
    export(saved(model, tmp_path / "run"), tmp_path / "out")
    assert reloaded(model, tmp_path / "out").config.limit == float("inf")
