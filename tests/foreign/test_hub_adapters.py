"""Adapters and base models load into a model with adapters, as PEFT loads them."""

import peft
import pytest
import torch

from asyncckpt import CheckpointError, MismatchError, UnsupportedStateError, export
from tests.exporting.helpers import assert_same_files, logits, moe, scramble
from tests.foreign.hub_models import (
    assert_same,
    edit,
    emptied,
    fresh,
    llama,
    load,
    on_meta,
    publish,
)

TASK = {"task_type": "CAUSAL_LM"}
ATTENTION = {"target_modules": ["q_proj", "v_proj"], **TASK}


def lora(**options):
    return peft.LoraConfig(r=2, **ATTENTION | options)


CONFIGS = {
    "lora": lora,
    "copies": lambda: lora(modules_to_save=["norm", "lm_head"]),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "o_proj"]),
    "experts": lambda: lora(target_parameters=["gate_up_proj", "down_proj"]),
    "dora": lambda: lora(use_dora=True),
    "tokens": lambda: lora(trainable_token_indices=[3, 9]),
    "ia3": lambda: peft.IA3Config(**ATTENTION, feedforward_modules=[]),
    "loha": lambda: peft.LoHaConfig(r=2, **ATTENTION),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=3, **TASK),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base") / "hub"
    return folder, publish(moe(moe_intermediate_size=8), folder)


def pretrained(base):
    return type(base[1]).from_pretrained(base[0])


def publish_adapter(base, config, folder):
    scramble(peft.get_peft_model(pretrained(base), config)).save_pretrained(folder)
    return peft.PeftModel.from_pretrained(pretrained(base), folder, adapter_name="mlp")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CONFIGS)
def test_a_base_model_and_then_its_adapter(base, name, tmp_path):
    theirs = publish_adapter(base, CONFIGS[name](), tmp_path / "adapter")
    start = pretrained(base) if name == "tokens" else fresh(base[1])
    ours = peft.get_peft_model(start, CONFIGS[name](), adapter_name="mlp")
    if name in ("dora", "tokens"):
        with pytest.raises(CheckpointError, match=r"magnitude|trainable_token_indices"):
            load(ours, base[0])
    if name != "tokens":
        load(ours, base[0], strict=name != "dora")
    if name in ("lora", "copies", "experts"):
        assert torch.equal(logits(ours), logits(base[1]))
    [note] = load(ours, tmp_path / "adapter")
    assert "such a file has no" in note
    assert_same(ours, theirs)
    assert torch.equal(logits(ours), logits(theirs))


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter") / "hub"
    return folder, publish_adapter(base, lora(), folder)


def test_an_export_of_the_adapter_is_the_adapter(adapter, tmp_path):
    export(adapter[0], tmp_path / "out")
    assert_same_files(tmp_path / "out", adapter[0])


@pytest.mark.parametrize("is_injected", [False, True])
def test_a_model_with_an_adapter_and_no_wrapper(base, adapter, is_injected):
    ours = fresh(base[1])
    if is_injected:
        peft.inject_adapter_in_model(lora(), ours)
    else:
        ours.add_adapter(lora())
    load(ours, base[0])
    load(ours, adapter[0])
    assert torch.equal(logits(ours), logits(adapter[1]))


def test_only_the_active_adapter_is_loaded(base, adapter):
    ours = peft.get_peft_model(pretrained(base), lora())
    ours.add_adapter("second", lora())
    ours.set_adapter("second")
    load(ours, adapter[0])
    assert torch.equal(logits(ours), logits(adapter[1]))
    ours.set_adapter("default")
    assert torch.equal(logits(ours), logits(base[1]))
    ours.base_model.set_adapter(["default", "second"])
    with pytest.raises(MismatchError, match="set_adapter"):
        load(ours, adapter[0])


def test_an_adapter_that_computes_otherwise_is_refused(base, adapter):
    with pytest.raises(MismatchError, match="lora_alpha was 8, and is 32"):
        load(peft.get_peft_model(pretrained(base), lora(lora_alpha=32)), adapter[0])


def test_what_a_file_should_have_is_still_missed(base, tmp_path):
    publish_adapter(base, lora(), tmp_path / "adapter")
    ours = peft.get_peft_model(pretrained(base), lora())
    state = ours.state_dict()
    del state["base_model.model.model.norm.weight"]
    torch.save(state, tmp_path / "whole.pt")
    with pytest.raises(MismatchError, match=r"(?s)Not in the checkpoint.*model\.norm"):
        load(ours, tmp_path / "whole.pt")
    edit(
        tmp_path / "adapter" / "adapter_model.safetensors",
        lambda tensors: {k: t for k, t in tensors.items() if "1.self_attn.v" not in k},
    )
    with pytest.raises(
        MismatchError, match=r"(?s)Not in the checkpoint.*v_proj\.lora_A"
    ):
        load(ours, tmp_path / "adapter")


def test_an_adapter_alone_does_not_fill_an_empty_model(base, adapter):
    with torch.device("meta"):
        ours = peft.get_peft_model(on_meta(base[1]), lora())
    emptied(ours)
    for path, missing in (adapter[0], "embed_tokens"), (base[0], "lora_A"):
        with pytest.raises(
            MismatchError, match=f"(?s)Not in the checkpoint.*{missing}"
        ):
            load(ours, path)
    load(ours, base[0], strict=False)
    load(ours, adapter[0])
    assert torch.equal(logits(ours), logits(adapter[1]))


def test_a_base_model_is_refused_under_an_adapter_that_was_made_of_another(tmp_path):
    theirs = publish(llama(), tmp_path / "hub")
    ours = peft.get_peft_model(fresh(theirs), lora(init_lora_weights="pissa"))
    with pytest.raises(UnsupportedStateError, match="pissa"):
        load(ours, tmp_path / "hub")
