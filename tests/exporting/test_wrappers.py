"""The model inside an object that was written for torch.distributed.checkpoint."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from asyncckpt import UnsupportedStateError, UsageError, export
from tests.exporting.helpers import (
    assert_same_files,
    gpt2,
    moe,
    save,
    scramble,
    tensors_in,
)
from tests.exporting.test_files import Odd


class AppState:
    def __init__(self, model, optimizer=None):
        self.model = model
        self.optimizer = optimizer or torch.optim.AdamW(model.parameters())

    def state_dict(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optim": optimizer}

    def load_state_dict(self, state):
        raise NotImplementedError


class Holder:
    """``read`` makes the ``state_dict`` of the ``modules``."""

    def __init__(self, read, *modules):
        self.read, self.modules = read, list(modules)

    def state_dict(self):
        return self.read(*self.modules)

    def load_state_dict(self, state):
        raise NotImplementedError


def flat(*stages):
    """As torchtitan's ModelWrapper does it."""
    return {k: v for stage in stages for k, v in stage.state_dict().items()}


def stage_of(model, number):
    """One of two stages, with the names that its layers have in the whole model."""
    stage = copy.deepcopy(model)
    stage.model.layers[1 - number] = nn.Identity()
    if number == 0:
        stage.model.norm = stage.lm_head = None
    elif not model.config.tie_word_embeddings:
        stage.model.embed_tokens = None
    return stage


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        AppState,
        lambda model: Holder(lambda m: {k: v + 0 for k, v in flat(m).items()}, model),
        lambda model: Holder(flat, stage_of(model, 0), stage_of(model, 1)),
        lambda model: [stage_of(model, 0), stage_of(model, 1)],
        lambda model: [AppState(stage_of(model, 1)), AppState(stage_of(model, 0))],
    ],
)
def test_the_files_are_those_of_save_pretrained(wrap, tied, tmp_path):
    model = scramble(moe("Mixtral", tie_word_embeddings=tied))
    checkpoint = save({"app": wrap(model)}, tmp_path / "run")
    for original in False, True:
        ours, theirs = tmp_path / f"ours-{original}", tmp_path / f"theirs-{original}"
        export(checkpoint, ours, model="app", original_format=original)
        model.save_pretrained(theirs, save_original_format=original)
        assert_same_files(ours, theirs)


def test_prefixes_copies_and_frozen_helpers_do_not_matter(tmp_path):
    def read(model, helper):
        state = model.state_dict(prefix="net.")
        return {"step": torch.ones(1)} | {k: v.clone() for k, v in state.items()}

    app = Holder(read, torch.compile(Odd()), nn.Linear(2, 2).requires_grad_(False))
    export(save({"app": app}, tmp_path / "run"), tmp_path, model="app", dtype="bf16")
    expected = dict(Odd().bfloat16().state_dict())
    torch.testing.assert_close(tensors_in(tmp_path), expected, rtol=0, atol=0)


def test_an_adapter_needs_no_base_weights(tmp_path):
    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    model = scramble(get_peft_model(gpt2(), config))
    app = Holder(lambda m: {k: v for k, v in flat(m).items() if "lora" in k}, model)
    export(save({"app": app}, tmp_path / "run"), tmp_path / "ours", model="app")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")


def test_the_extra_state_of_every_stage_is_exported(tmp_path):
    stages = [nn.ModuleDict({str(number): Odd(number)}) for number in range(2)]
    export(save({"model": stages}, tmp_path / "run"), tmp_path)
    torch.testing.assert_close(tensors_in(tmp_path), flat(*stages), rtol=0, atol=0)


def test_what_is_not_clearly_one_whole_model_is_refused(tmp_path):
    one, other = nn.Linear(2, 2), nn.Linear(2, 2)
    frozen = nn.Embedding(2, 2).requires_grad_(False)
    cases = {
        "in each of 'a', 'b'": Holder(
            lambda a, b: {"a": flat(a), "b": flat(b)}, one, other
        ),
        "does not have bias": Holder(lambda a: {"weight": a.weight}, one),
        "stores more beside": Holder(
            lambda a, b: flat(a) | {"more": b.weight}, one, frozen
        ),
    }
    for number, (message, app) in enumerate(cases.items()):
        checkpoint = save({"app": app}, tmp_path / str(number))
        with pytest.raises(UnsupportedStateError, match=message):
            export(checkpoint, tmp_path / "out", model="app")
    checkpoint = save({"app": Holder(dict), "net": one}, tmp_path / "none")
    with pytest.raises(UsageError, match="Choose from 'net'"):
        export(checkpoint, tmp_path / "out", model="app")


def test_stages_with_different_configs_draw_a_warning(tmp_path, caplog):
    stages = [stage_of(moe(), number) for number in range(2)]
    stages[1].config.num_hidden_layers = 1
    export(save({"model": stages}, tmp_path / "run"), tmp_path / "out")
    assert "different configs" in caplog.text
