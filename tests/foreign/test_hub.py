"""Loads of ``save_pretrained`` folders in one process, against ``from_pretrained``."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import conversion_mapping
from transformers import core_model_loading as ops
from transformers.core_model_loading import WeightConverter

from asyncckpt import AsyncCheckpointer, MismatchError, UnsupportedStateError, export
from tests.exporting.helpers import assert_same_files, logits, moe, scramble
from tests.foreign.hub_models import (
    MODELS,
    assert_same,
    edit,
    emptied,
    fresh,
    llama,
    load,
    on_meta,
    publish,
)

FILE = "model.safetensors"


@pytest.mark.parametrize("name", MODELS)
def test_an_empty_model_becomes_that_of_from_pretrained(name, tmp_path):
    theirs = publish(MODELS[name](), tmp_path / "hub", max_shard_size=9000)
    ours = emptied(on_meta(theirs))
    assert load(ours, tmp_path / "hub") == []
    assert_same(ours, theirs)
    if name not in ("dinov2", "t5"):
        assert torch.equal(logits(ours), logits(theirs))


@pytest.mark.parametrize("name", ["llama", "mixtral", "llava"])
def test_an_export_of_the_folder_is_the_folder(name, tmp_path):
    publish(MODELS[name](), tmp_path / "hub", max_shard_size=9000)
    export(tmp_path / "hub", tmp_path / "out", original_format=name == "llava")
    assert_same_files(tmp_path / "out", tmp_path / "hub")


def test_legacy_names_and_a_prefix_that_only_one_side_has(tmp_path):
    publish(MODELS["bert"](), tmp_path / "lm")
    legacy = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}

    def aged(tensors):
        for new, old in legacy.items():
            tensors = {key.replace(new, old): t for key, t in tensors.items()}
        return tensors | {"bert.embeddings.position_ids": torch.arange(512)[None]}

    edit(tmp_path / "lm" / FILE, aged)
    theirs = transformers.BertForMaskedLM.from_pretrained(tmp_path / "lm")
    ours = fresh(theirs)
    assert load(ours, tmp_path / "lm") == []
    assert_same(ours, theirs)

    base = transformers.BertModel(theirs.config, add_pooling_layer=False)
    with pytest.raises(MismatchError, match=r"(?s)Only in the checkpoint.*cls\.predic"):
        load(base, tmp_path / "lm")
    load(base, tmp_path / "lm", strict=False)
    assert_same(base, theirs.bert)

    base.save_pretrained(tmp_path / "base")
    load(ours := fresh(theirs), tmp_path / "base", strict=False)
    assert_same(ours.bert, theirs.bert)


def test_a_model_inside_the_programs_own_module(tmp_path):
    theirs = publish(moe("Mixtral"), tmp_path / "hub")
    ours = torch.nn.ModuleDict({"net": emptied(on_meta(theirs))})
    load(ours, tmp_path / "hub", rename={"": "net"})
    assert_same(ours.net, theirs)


def test_weights_that_are_fused_already_and_another_dtype(tmp_path):
    theirs = publish(moe("Mixtral"), tmp_path / "fused", save_original_format=False)
    load(ours := fresh(theirs), tmp_path / "fused")
    assert_same(ours, theirs)
    theirs.save_pretrained(tmp_path / "hub")
    load(ours := fresh(theirs).bfloat16(), tmp_path / "hub")
    assert_same(ours, theirs.bfloat16())


@pytest.fixture
def convert_llama(monkeypatch):
    """Return a function that gives Llama these conversions."""
    real = conversion_mapping.get_checkpoint_conversion_mapping

    def give(*rules):
        monkeypatch.setattr(
            conversion_mapping,
            "get_checkpoint_conversion_mapping",
            lambda name: copy.deepcopy([*rules]) if name == "llama" else real(name),
        )

    return give


def test_a_conversion_that_keeps_name_and_shape_is_only_for_its_own_files(
    convert_llama, tmp_path
):
    name = "q_proj.weight"
    convert_llama(WeightConverter(name, name, [ops.PermuteForRope()]))
    theirs = publish(llama(), tmp_path / "hub")
    load(ours := fresh(theirs), tmp_path / "hub")
    assert_same(ours, theirs)
    torch.save(theirs.state_dict() | {"more": torch.ones(1)}, tmp_path / "memory.pt")
    load(ours := fresh(theirs), tmp_path / "memory.pt", strict=False)
    assert_same(ours, theirs)


def test_a_conversion_that_computes_is_refused(convert_llama, tmp_path):
    class Negate(ops.ConversionOps):
        def convert(self, tensors, target_patterns, **_):
            return {target_patterns[0]: -next(iter(tensors.values()))[0]}

    theirs = publish(llama(), tmp_path / "hub")
    edit(
        tmp_path / "hub" / FILE,
        lambda tensors: {k.replace("q_proj", "minus"): t for k, t in tensors.items()},
    )
    convert_llama(WeightConverter("minus.weight", "q_proj.weight", [Negate()]))
    with pytest.raises(UnsupportedStateError, match=r"q_proj.*\(Negate\) calls neg"):
        load(fresh(theirs), tmp_path / "hub")


def test_a_quantized_file_is_refused_even_where_the_rest_would_fit(tmp_path):
    theirs = publish(llama(), tmp_path / "hub")
    scale = "model.layers.0.mlp.up_proj.weight_scale_inv"
    edit(tmp_path / "hub" / FILE, lambda tensors: tensors | {scale: torch.ones(1)})
    with pytest.raises(UnsupportedStateError, match=f"quantized.*{scale}"):
        load(fresh(theirs), tmp_path / "hub", strict=False)


EXPERT = "model.layers.1.mlp.experts."


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.", "3.", r"lacks .*experts\.1\."),
        ("0.", "3.", r"lacks .*experts\.0\."),
        ("1.", None, r"lacks .*experts\.1\."),
        ("2.up", None, r"3 like .*gate_proj.weight and 2 like .*up_proj"),
        ("2.", None, r"gate_up_proj.*\[2, 12, 16\]"),
    ],
)
def test_a_missing_expert_never_shifts_the_others(old, new, message, tmp_path):
    theirs = publish(moe(), tmp_path / "hub")
    edit(
        tmp_path / "hub" / FILE,
        lambda tensors: {
            key.replace(EXPERT + old, f"{EXPERT}{new}"): tensor
            for key, tensor in tensors.items()
            if new or EXPERT + old not in key
        },
    )
    before = copy.deepcopy(ours := fresh(theirs))
    with pytest.raises(MismatchError, match=message):
        load(ours, tmp_path / "hub")
    assert_same(ours, before)


def test_a_weight_under_two_names_is_refused(tmp_path):
    theirs = publish(moe(), tmp_path / "hub")
    fused = {f"{EXPERT}down_proj": torch.zeros(3, 16, 6)}
    edit(tmp_path / "hub" / FILE, lambda tensors: tensors | fused)
    with pytest.raises(MismatchError, match="down_proj twice"):
        load(fresh(theirs), tmp_path / "hub")


def test_keys_that_the_model_may_lack_or_ignores(tmp_path):
    theirs = publish(llama(), tmp_path / "hub")
    old = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    edit(
        tmp_path / "hub" / FILE,
        lambda tensors: old | {k: t for k, t in tensors.items() if "l.norm" not in k},
    )
    ours, empty = fresh(theirs), emptied(on_meta(theirs))
    with pytest.raises(MismatchError, match=r"(?s)Not in the checkpoint.*model\.norm"):
        load(ours, tmp_path / "hub")
    for model in (ours, empty):
        model._keys_to_ignore_on_load_missing = {r"model\.norm"}
    [note] = load(ours, tmp_path / "hub")
    assert "model.norm.weight" in note
    with pytest.raises(MismatchError, match=r"(?s)Not in the checkpoint.*model\.norm"):
        load(empty, tmp_path / "hub")


def test_a_snapshot_in_the_cache_of_the_hub(tmp_path):
    theirs = publish(moe(), tmp_path / "hub", max_shard_size=9000)
    blobs = tmp_path / "models--a--b" / "blobs"
    snapshot = blobs.parent / "snapshots" / ("0a" * 20)
    blobs.mkdir(parents=True)
    snapshot.mkdir(parents=True)
    for number, file in enumerate((tmp_path / "hub").iterdir()):
        shutil.copy(file, blobs / f"{number:064x}")
        (snapshot / file.name).symlink_to(f"../../blobs/{number:064x}")
    load(ours := fresh(theirs), snapshot)
    assert_same(ours, theirs)
    export(snapshot, tmp_path / "out")
    assert_same_files(tmp_path / "out", tmp_path / "hub")


def test_diffusers_models_with_old_names_and_unsaved_buffers(tmp_path):
    import diffusers

    vae = diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2)
    scramble(vae).save_pretrained(tmp_path / "vae", variant="fp16")
    [file] = (tmp_path / "vae").glob("*.safetensors")
    old = {k.replace("to_q", "query"): t for k, t in vae.state_dict().items()}
    save_file(old, file)
    load(ours := vae.from_config(vae.config), tmp_path / "vae")
    assert_same(ours, vae)

    sizes = {"num_attention_heads": 2, "attention_head_dim": 4, "num_layers": 1}
    dit = scramble(diffusers.DiTTransformer2DModel(**sizes, sample_size=8))
    dit.save_pretrained(tmp_path / "dit", max_shard_size=9000)
    ours = dit.from_config(dit.config)
    ours.pos_embed.pos_embed = torch.zeros_like(ours.pos_embed.pos_embed)
    load(ours, tmp_path / "dit")
    assert_same(ours, dit)
    export(tmp_path / "dit", tmp_path / "out")
    assert_same(dit.from_pretrained(tmp_path / "out"), dit)


def test_a_config_that_gives_the_weights_another_meaning_is_noted(tmp_path):
    def llama(**settings):
        sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 8}
        config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **settings)
        return transformers.LlamaForCausalLM(config)

    llama(num_attention_heads=2).save_pretrained(tmp_path / "hub")
    checkpointer = AsyncCheckpointer({"model": llama(num_attention_heads=4)}, tmp_path)
    assert (
        "num_attention_heads=2, not 4" in checkpointer.load(tmp_path / "hub").notes[0]
    )
