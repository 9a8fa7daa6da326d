"""What gives the saved bytes their meaning is recorded, and compared at a load."""

import pytest
import torch
from peft import AdaLoraConfig, LoraConfig, get_peft_model
from torch import nn
from torch.optim import lr_scheduler as schedules
from transformers import LlamaConfig, LlamaForCausalLM

from asyncckpt import AsyncCheckpointer, MismatchError

TOKENS = torch.arange(6)[None]


def notes_of(saved, loading, path, **options):
    AsyncCheckpointer(saved, path).save(1).result()
    return AsyncCheckpointer(loading, path).load(**options).notes


def quantised(seed, **options):
    from bitsandbytes.nn import Linear4bit

    torch.manual_seed(seed)
    return nn.Sequential(Linear4bit(256, 128, **options)).to("cpu")


def dequantised(model):
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(model[0].weight.data, model[0].weight.quant_state)


@pytest.mark.parametrize("twice", [False, True], ids=["once", "double quantisation"])
def test_4_bit_weights_come_back_with_their_scales(tmp_path, twice):
    saved, loading = (
        quantised(seed, quant_type="nf4", compress_statistics=twice) for seed in (0, 1)
    )
    assert notes_of({"model": saved}, {"model": loading}, tmp_path) == ()
    assert torch.equal(dequantised(loading), dequantised(saved))


def test_another_4_bit_type_is_refused_by_name(tmp_path):
    saved, loading = quantised(0, quant_type="nf4"), quantised(0, quant_type="fp4")
    before = dequantised(loading)
    with pytest.raises(
        MismatchError, match=r"model/0 has .*nf4 in the checkpoint.*fp4"
    ):
        notes_of({"model": saved}, {"model": loading}, tmp_path)
    notes = AsyncCheckpointer({"model": loading}, tmp_path).load(strict=False).notes
    assert "nf4" in notes[0]
    assert torch.equal(dequantised(loading), before)


def adapted(config, seed=0):
    torch.manual_seed(5)  # A pretrained base is the same in every launch.
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    torch.manual_seed(seed)
    return get_peft_model(base, config)


def lora(seed=0, **options):
    options |= {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return adapted(LoraConfig(r=2, **options), seed).eval()


@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
@pytest.mark.parametrize("merged", ["at the save", "at the load", "at both"])
def test_a_merged_adapter_counts_once(tmp_path, merged, use_dora):
    saved, loading = lora(0, use_dora=use_dora), lora(1, use_dora=use_dora)
    expected = saved(TOKENS).logits
    if merged != "at the load":
        saved.merge_adapter()
    if merged != "at the save":
        loading.merge_adapter()
    notes = notes_of({"model": saved}, {"model": loading}, tmp_path)
    assert ["merged at the save" in note for note in notes] == [True] * len(notes)
    assert len(notes) == (merged != "at both")
    torch.testing.assert_close(loading(TOKENS).logits, expected)
    if merged != "at the save":
        loading.unmerge_adapter()
        torch.testing.assert_close(loading(TOKENS).logits, expected)


def test_another_adapter_scale_is_named(tmp_path):
    models = ({"model": lora(lora_alpha=alpha)} for alpha in (8, 16))
    (note,) = notes_of(*models, tmp_path)
    assert "scaling" in note
    assert note.index("4.0") < note.index("8.0")


@pytest.mark.parametrize("saved_at", [3, 8], ids=["while it allocates", "after"])
def test_adalora_goes_on_with_its_ranks(tmp_path, saved_at):
    def build(seed):
        budget = {"init_r": 4, "target_r": 2, "tinit": 1, "tfinal": 4, "total_step": 10}
        config = AdaLoraConfig(target_modules=["q_proj", "v_proj"], **budget)
        model = adapted(config, seed)
        return {
            "model": model,
            "optimizer": torch.optim.AdamW(model.parameters(), 0.05),
        }

    def train(job, steps):
        for step in steps:
            job["model"](TOKENS, labels=TOKENS).loss.backward()
            job["optimizer"].step()
            job["model"].base_model.update_and_allocate(step)
            job["optimizer"].zero_grad()
        return [weight.tolist() for weight in job["model"].parameters()]

    saved, loading = build(0), build(1)
    train(saved, range(saved_at))
    assert notes_of(saved, loading, tmp_path) == ()
    assert train(loading, range(saved_at, 10)) == train(saved, range(saved_at, 10))


def job(rate=0.01, schedule=None, **options):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.AdamW(model.parameters(), rate, **options)
    source = {"model": model, "optimizer": optimizer}
    return source | ({"scheduler": schedule(optimizer)} if schedule else {})


def trained(source, steps=3):
    for _ in range(steps):
        source["model"](torch.ones(2)).sum().backward()
        source["optimizer"].step()
        if "scheduler" in source:
            source["scheduler"].step()
    return source


def test_weights_that_trained_and_are_frozen_now_are_named(tmp_path):
    loading = job()
    loading["model"][0].requires_grad_(False)
    (note,) = notes_of(trained(job()), loading, tmp_path)
    assert "frozen here: model/0.weight, model/0.bias." in note
    assert AsyncCheckpointer(loading, tmp_path).load(only=["model"]).notes == ()


def cosine(steps):
    return lambda optimizer: schedules.CosineAnnealingLR(optimizer, steps)


@pytest.mark.parametrize(
    ("before", "after", "asked", "kept"),
    [
        ({}, {"rate": 0.001}, "lr=0.001", "0.01"),
        ({}, {"weight_decay": 0.5}, "weight_decay=0.5", "0.01"),
        ({"schedule": cosine(9)}, {"schedule": cosine(90)}, "T_max=90", "9"),
        (*({"schedule": cosine(9), "rate": r} for r in (0.1, 0.2)), "lr=0.2", "0.1"),
    ],
)
def test_a_setting_that_the_checkpoint_replaces_is_named(
    tmp_path, before, after, asked, kept
):
    (note,) = notes_of(trained(job(**before)), job(**after), tmp_path)
    assert f"set {asked} for" in note
    assert f"checkpoint's {kept} replaced it. To keep" in note


def test_the_remedy_for_a_new_rate_works(tmp_path):
    loading = job(0.2, cosine(9))
    notes_of(trained(job(0.1, cosine(9))), loading, tmp_path)
    expected = trained(job(0.2, cosine(9)))["optimizer"].param_groups[0]["lr"]
    group = loading["optimizer"].param_groups[0]
    group["lr"], group["initial_lr"] = expected, 0.2
    loading["scheduler"].base_lrs = [0.2]
    uninterrupted = trained(job(0.2, cosine(9)), 5)
    assert trained(loading, 2)["scheduler"].get_last_lr() == pytest.approx(
        uninterrupted["scheduler"].get_last_lr()
    )


def test_a_rate_that_training_changed_draws_no_note_at_any_resume(tmp_path):
    for step in range(3):
        source = job()
        with AsyncCheckpointer(source, tmp_path) as checkpointer:
            loaded = checkpointer.load()
            assert loaded is None or loaded.notes == ()
            trained(source)["optimizer"].param_groups[0]["lr"] /= 2
            checkpointer.save(step)
