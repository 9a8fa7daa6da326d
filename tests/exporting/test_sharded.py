"""Exports of what real ranks saved, against the live model's own logits."""

import pytest
import torch
from safetensors.torch import load_file

from asyncckpt import AsyncCheckpointer, MismatchError, open_checkpoint
from asyncckpt.exporting.pipeline import export
from asyncckpt.load import windows
from tests.exporting.helpers import TOKENS, gpt2, logits, read_json
from tests.exporting.test_mean import mean_of
from tests.support.ranks import run_ranks
from tests.support.strategies import full_weights, make_accelerator

CASES = {
    "zero2": ("zero2", "bf16", False),
    "lora": ("zero3", "no", True),
    "fsdp2": ("fsdp2", "no", False),
}


def is_laid_out_by(strategy, params):
    if strategy == "zero2":
        return len({param.untyped_storage().data_ptr() for param in params}) == 1
    if strategy == "zero3":
        return any(param.numel() == 0 for param in params)
    return all(hasattr(param, "placements") for param in params)


def train_and_save(root):
    from peft import LoraConfig, get_peft_model

    found = {}
    for name, (strategy, precision, is_lora) in CASES.items():
        accelerator = make_accelerator(strategy, mixed_precision=precision)
        model = gpt2().train()
        if is_lora:
            config = LoraConfig(
                target_modules=["c_attn"], modules_to_save=["wpe"], fan_in_fan_out=True
            )
            model = get_peft_model(model, config)
            model.get_input_embeddings().requires_grad_()
        trainable = [p for p in model.parameters() if p.requires_grad]
        loader = torch.utils.data.DataLoader(list(TOKENS) * 4, batch_size=1)
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.AdamW(trainable, lr=0.01), loader
        )
        for batch in loader:
            accelerator.backward(model(input_ids=batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        with AsyncCheckpointer(accelerator, root / name) as checkpointer:
            checkpointer.save(2)
        assert is_laid_out_by(strategy, list(model.parameters()))
        if not is_lora:
            found[f"{name} weights"] = full_weights(accelerator, model)
        found[name] = logits(model)
    stage = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(stage.weight, accelerator.process_index)
    AsyncCheckpointer({"model": stage}, root / "stages").save(1).result()
    return found


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("sharded")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHDYNAMO_DISABLE", "1")
        return root, run_ranks(2, train_and_save, root, timeout=280)[0]


@pytest.mark.parametrize("name", ["zero2", "fsdp2"])
def test_from_pretrained_gives_the_same_logits(trained, name, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    root, expected = trained
    monkeypatch.setattr(windows, "window_for", lambda *_: 1000)
    export(root / name, tmp_path)
    assert read_json(tmp_path / "config.json")["architectures"] == ["GPT2LMHeadModel"]
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.dtype == (torch.bfloat16 if name == "zero2" else torch.float32)
    assert torch.equal(logits(model), expected[name])
    assert not torch.equal(logits(gpt2().to(model.dtype)), expected[name])


def test_float32_gives_the_master_weights(trained, tmp_path):
    export(trained[0] / "zero2", tmp_path, dtype="float32")
    weight = load_file(tmp_path / "model.safetensors")["transformer.wte.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


def test_a_mean_is_that_of_the_gathered_master_weights(trained, tmp_path):
    root, gathered = trained
    export([root / "zero2", root / "fsdp2"], tmp_path)
    expected = mean_of([gathered["zero2 weights"], gathered["fsdp2 weights"]])
    found = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["zero2", "fsdp2"])
def test_a_sharded_optimizers_groups_need_no_job(trained, name):
    [group] = open_checkpoint(trained[0] / name).read_state("optimizer")["param_groups"]
    assert group["params"] == [f"model/{key}" for key, _ in gpt2().named_parameters()]
    assert (group["lr"], tuple(group["betas"])) == (0.01, (0.9, 0.999))


def test_lora_with_a_trained_embedding_under_zero3_loads_in_peft(trained, tmp_path):
    from peft import PeftModel

    root, expected = trained
    export(open_checkpoint(root / "lora"), tmp_path)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    assert all(weight.numel() for weight in weights.values())
    assert not any("mlp" in name for name in weights)
    assert torch.equal(
        logits(PeftModel.from_pretrained(gpt2(), tmp_path)), expected["lora"]
    )


def test_ranks_that_hold_different_models_are_refused(trained, tmp_path):
    with pytest.raises(MismatchError, match="no one model"):
        export(trained[0] / "stages", tmp_path)
