"""State that would go in without an error, but to the wrong place or only in part."""

import pytest
import torch
from torch import nn

from asyncckpt import AsyncCheckpointer, CheckpointError, MismatchError
from tests.support.staging import copying_late


class Count:
    def __init__(self, value=0):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Tokens(Count):
    pass


def save(source, path):
    AsyncCheckpointer(source, path).save(1).result()


def test_objects_in_another_order_are_refused(tmp_path):
    save({"object": Count(1), "object_1": Tokens(2)}, tmp_path)
    swapped = {"object": Tokens(), "object_1": Count()}
    with pytest.raises(MismatchError, match="object is a Count in the checkpoint"):
        AsyncCheckpointer(swapped, tmp_path).load()
    assert [obj.value for obj in swapped.values()] == [0, 0]


def test_a_renamed_class_is_restored_with_a_note(tmp_path):
    save({"object": Count(1)}, tmp_path)
    renamed = Tokens()
    (note, *_) = AsyncCheckpointer({"object": renamed}, tmp_path).load().notes
    assert renamed.value == 1
    assert "a Tokens here" in note


def trained(make_optimizer, *widths, order=1):
    model = nn.ModuleList(nn.Linear(width, 4, bias=False) for width in widths)
    optimizer = make_optimizer(list(model.parameters())[::order])
    for param in model.parameters():
        param.grad = torch.rand_like(param)
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


def state_of(source, layer):
    state = source["optimizer"].state.get(source["model"][layer].weight, {})
    return {key: value.tolist() for key, value in state.items()}


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adafactor])
def test_state_follows_the_name_and_not_the_position(tmp_path, optimizer):
    saved, live = trained(optimizer, 3, 3), trained(optimizer, 3, 3, order=-1)
    save(saved, tmp_path)
    AsyncCheckpointer(live, tmp_path).load()
    assert [state_of(live, n) for n in (0, 1)] == [state_of(saved, n) for n in (0, 1)]


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Adafactor])
def test_a_resized_weight_does_not_get_the_old_ones_state(tmp_path, optimizer):
    saved, live = trained(optimizer, 3, 1, 2), trained(optimizer, 3, 5)
    save(saved, tmp_path)
    checkpointer = AsyncCheckpointer(live, tmp_path)
    with pytest.raises(MismatchError, match=r"Shapes differ:\n.*model/1\.weight"):
        checkpointer.load(only=["optimizer"])
    checkpointer.load(strict=False)
    assert [state_of(live, n) for n in (0, 1)] == [state_of(saved, 0), {}]


def test_the_scales_of_a_4_bit_layer_come_with_its_weights(tmp_path):
    import bitsandbytes

    saved, live = (
        bitsandbytes.nn.LinearNF4(64, 64, compress_statistics=False).to("cpu")
        for _ in "ab"
    )
    save({"model": saved}, tmp_path)
    AsyncCheckpointer({"model": live}, tmp_path).load()
    one, other = (
        bitsandbytes.functional.dequantize_4bit(m.weight.data, m.weight.quant_state)
        for m in (saved, live)
    )
    assert torch.equal(one, other)


class WriteOnly(nn.Linear):
    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}scale"] = torch.tensor(self.scale)


def test_extra_state_that_a_module_ignores_is_an_error(tmp_path):
    saved, live = WriteOnly(2, 2), WriteOnly(2, 2)
    saved.scale, live.scale = 1.0, 2.0
    save({"model": saved}, tmp_path)
    with pytest.raises(CheckpointError, match="scale does not take its saved value"):
        AsyncCheckpointer({"model": live}, tmp_path).load()


def test_groups_that_were_split_or_joined_are_reported(tmp_path):
    def one(params):
        return torch.optim.AdamW(params, weight_decay=0.3)

    def two(params):
        pairs = zip(params, (0.1, 0.0), strict=True)
        return torch.optim.AdamW([{"params": p, "weight_decay": d} for p, d in pairs])

    for saved, live, note in ((one, two, "were one"), (two, one, "joins saved groups")):
        save(trained(saved, 3, 3), tmp_path / note)
        source = trained(live, 3, 3)
        notes = AsyncCheckpointer(source, tmp_path / note).load().notes
        assert note in notes[0]
        assert {g["weight_decay"] for g in source["optimizer"].param_groups} == {0.3}


class Overriding(nn.Linear):
    def state_dict(self, *args, prefix="", **kwargs):
        state = super().state_dict(*args, prefix=prefix, **kwargs)
        state[f"{prefix}seen"] = self.seen
        state[f"{prefix}kernel"] = state.pop(f"{prefix}weight")
        return state

    def _load_from_state_dict(self, state, prefix, *args):
        self.seen = state.pop(f"{prefix}seen")
        state[f"{prefix}weight"] = state.pop(f"{prefix}kernel")
        super()._load_from_state_dict(state, prefix, *args)


def hooked(*shape):
    def write(module, state, prefix, metadata):
        state[f"{prefix}seen"] = module.seen
        state[f"{prefix}weight"] = module.weight.half()

    def read(module, state, prefix, *args):
        module.seen = state.pop(f"{prefix}seen")

    layer = nn.Linear(*shape)
    layer.register_state_dict_post_hook(write)
    layer.register_load_state_dict_pre_hook(read)
    return layer


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("seen", [7, torch.tensor([7.0, torch.nan])], ids=type)
@pytest.mark.parametrize("make", [Overriding, hooked])
def test_what_a_hook_or_an_override_adds_comes_back(tmp_path, make, seen, nested):
    layers = make(3, 2), make(3, 2)
    layers[0].seen, layers[1].seen = seen, torch.zeros(2)
    saved, live = ({"model": nn.Sequential(one) if nested else one} for one in layers)
    save(saved, tmp_path)
    names = AsyncCheckpointer(live, tmp_path).load().names()
    assert repr(layers[1].seen) == repr(seen)
    assert torch.equal(layers[1].weight, layers[0].weight)
    assert not any("kernel" in name for name in names)


def test_scales_that_a_hook_adds_come_with_their_weights(tmp_path):
    from bitsandbytes.nn.parametrize import replace_parameter_4bit

    saved, live = nn.Linear(64, 64), nn.Linear(64, 64)
    live.weight.data *= 5
    for layer in saved, live:
        replace_parameter_4bit(layer, "weight")
    save({"model": saved}, tmp_path)
    AsyncCheckpointer({"model": live}, tmp_path).load()
    assert torch.equal(live.weight, saved.weight)


def test_an_unknown_fused_optimizer_gets_its_moments_in_their_order(tmp_path):
    class Unknown(torch.optim.AdamW):
        pass

    def build():
        model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        return {"model": model, "optimizer": Unknown(model.parameters(), fused=True)}

    def step(job):
        job["model"](batch).square().mean().backward()
        job["optimizer"].step()
        job["optimizer"].zero_grad()

    batch, first, second = torch.randn(2, 3, 8, 8), build(), build()
    step(first)
    save(first, tmp_path)
    AsyncCheckpointer(second, tmp_path).load()
    step(first)
    step(second)
    assert torch.equal(second["model"].weight, first["model"].weight)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_torchtitans_adams_are_stored_by_weight_as_torchs_are(tmp_path, name):
    module = {"__module__": "torchtitan.components.optim.optimizer"}
    model = nn.Linear(2, 2)
    optimizer = type(name, (getattr(torch.optim, name),), module)(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    save({"model": model, "optimizer": optimizer}, tmp_path)
    torchs = torch.optim.AdamW(model.parameters())
    AsyncCheckpointer({"model": model, "optimizer": torchs}, tmp_path).load()
    torch.testing.assert_close(torchs.state[model.bias], optimizer.state[model.bias])


def test_an_objects_tensors_come_back_as_the_kind_that_they_were(tmp_path):
    ones = torch.ones(2)
    kinds = [ones, ones.clone().requires_grad_(), nn.Parameter(ones.clone())]
    kinds.append(nn.Parameter(ones.clone(), requires_grad=False))
    save({"object": Count(kinds)}, tmp_path)
    live = Count()
    AsyncCheckpointer({"object": live}, tmp_path).load()
    assert repr(live.value) == repr(kinds)


def test_a_step_that_a_graph_could_replay_is_not_overlapped(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    before, source = model.weight.clone(), {"model": model, "optimizer": optimizer}
    with copying_late():
        pending = AsyncCheckpointer(source, tmp_path, overlap=True).save(1)
        model.weight.data.add_(1)
    saved = pending.result()
    assert torch.equal(saved.read("model/weight"), before)
