"""What ``to_empty`` takes from a model, and no checkpoint gives back."""

import pytest
import torch
import transformers
from accelerate import init_empty_weights

from asyncckpt import AsyncCheckpointer, MismatchError, UnsupportedStateError
from tests.foreign.hub_models import (
    assert_same,
    emptied,
    fresh,
    llama,
    load,
    on_meta,
    publish,
)


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama") / "hub"
    return folder, publish(llama(), folder)


def with_empty_weights(like):
    with init_empty_weights():
        return fresh(like)


@pytest.mark.parametrize("build", [on_meta, with_empty_weights, fresh])
@pytest.mark.parametrize("garbage", [0.0, float("nan"), -0.02, 1e-41, 3e30])
def test_empty_storage_is_filled_and_no_random_number_is_drawn(hub, build, garbage):
    ours = emptied(build(hub[1]))
    for buffer in ours.buffers():
        buffer.fill_(garbage)  # as DDP's broadcast of rank 0's garbage would
    before = torch.get_rng_state()
    assert load(ours, hub[0]) == []
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(ours, hub[1])


def test_storage_that_only_looks_like_values_is_filled_or_reported(hub):
    sure, unsure = emptied(on_meta(hub[1])), emptied(with_empty_weights(hub[1]))
    for buffer in (*sure.buffers(), *unsure.buffers()):
        buffer.data.fill_(1)
    assert load(sure, hub[0]) == []
    assert_same(sure, hub[1])
    [note] = load(unsure, hub[0])
    assert "rotary_emb.inv_freq" in note
    assert "to_empty" in note


@pytest.mark.parametrize("factor", [0.25, 0.0])
def test_a_buffer_that_the_program_changed_stays(hub, factor):
    chosen = hub[1].model.rotary_emb.inv_freq * factor
    built, empty = fresh(hub[1]), emptied(on_meta(hub[1]))
    built.model.rotary_emb.inv_freq = chosen.clone()
    empty.initialize_weights()
    empty.model.rotary_emb.inv_freq.copy_(chosen)
    for ours in (built, empty):
        load(ours, hub[0])
        assert torch.equal(ours.model.rotary_emb.inv_freq, chosen)


def test_a_cast_is_no_change(hub):
    ours = fresh(hub[1]).bfloat16().float()
    rounded = ours.model.rotary_emb.inv_freq.clone()
    assert load(ours, hub[0]) == []
    assert torch.equal(ours.model.rotary_emb.inv_freq, rounded)


class Scaled(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("scale", torch.full((1,), 2.0), persistent=False)


def test_a_buffer_that_nothing_computes_is_refused_until_it_is_filled(hub):
    assert load(Scaled(hub[1].config), hub[0]) == []
    with torch.device("meta"):
        ours = Scaled(hub[1].config)
    with pytest.raises(UnsupportedStateError, match="scale has empty storage"):
        load(emptied(ours), hub[0])
    ours.scale.fill_(2)
    load(ours, hub[0])
    assert_same(ours.model, hub[1].model)


def test_a_model_on_the_meta_device_is_refused(hub):
    with pytest.raises(UnsupportedStateError, match="meta device"):
        load(on_meta(hub[1]), hub[0])


def test_a_tie_that_to_empty_broke_is_refused(hub):
    ours = on_meta(hub[1]).to_empty(device="cpu")
    with pytest.raises(MismatchError, match=r"tie_weights\(\) after to_empty"):
        load(ours, hub[0], strict=False)


def test_a_broken_tie_is_reported_where_the_file_has_both_names(hub, tmp_path):
    torch.save(hub[1].state_dict(), tmp_path / "pytorch_model.bin")
    ours = on_meta(hub[1]).to_empty(device="cpu")
    [note] = load(ours, tmp_path)
    assert "tie_weights()" in note
    assert_same(ours, hub[1])


def test_a_restart_from_our_own_checkpoint_fills_them_too(hub, tmp_path):
    with AsyncCheckpointer({"model": hub[1]}, tmp_path) as checkpointer:
        checkpointer.save(1)
    ours = emptied(on_meta(hub[1]))
    assert AsyncCheckpointer({"model": ours}, tmp_path).load().notes == ()
    assert_same(ours, hub[1])
    assert torch.equal(ours.model.rotary_emb.inv_freq, hub[1].model.rotary_emb.inv_freq)
