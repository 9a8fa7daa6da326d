"""Of several saved objects, each live one gets its own, or the load is refused."""

import pytest
import torch
from torch import nn
from torch.optim import Adam
from typer.testing import CliRunner

from asyncckpt import (
    AsyncCheckpointer,
    DamagedCheckpointError,
    MismatchError,
    open_checkpoint,
)
from asyncckpt.cli.app import app
from tests.support.dcp_loops import AppState


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))


def stepped(optimizer, *models):
    sum(model(torch.ones(3)).square().sum() for model in models).backward()
    optimizer.step()
    return optimizer


def assert_equal(one, other):
    one, other = (each.state_dict() for each in (one, other))
    torch.testing.assert_close(
        one.get("state", one), other.get("state", other), rtol=0, atol=0
    )


def test_an_average_is_never_taken_for_the_model(load, tmp_path):
    model, average, live = net(0), net(1).state_dict(), net(2)
    load({"state_dict": model.state_dict(), "ema": {"model": average}}, {"model": live})
    assert_equal(model, live)
    state = {"net": model.state_dict(), "ema": {"module": average}}
    load(state, {"model": (live := net(2))})
    assert_equal(model, live)
    assert "model/0.bias" not in open_checkpoint(tmp_path / "old.pt").names()


def test_the_order_of_a_mapping_decides_nothing(load):
    state = {"state_dict": net(0).state_dict(), "state_dict_ema": net(1).state_dict()}
    with pytest.raises(MismatchError, match="average and net could each take"):
        load(state, {"average": net(2), "net": net(2)})


@pytest.mark.parametrize("is_nested", [False, True])
def test_an_optimizer_goes_with_its_model(load, is_nested):
    state, saved, live = {}, {}, {}
    for seed, name in enumerate(("actor", "critic")):
        model, live[name] = net(seed), net(5)
        saved[name] = stepped(Adam(model.parameters()), model)
        both = {"model": model.state_dict(), "optimizer": saved[name].state_dict()}
        flat = {name: both["model"], f"{name}_optimizer": both["optimizer"]}
        state |= {name: both} if is_nested else flat
    optimizers = {name: Adam(live[name].parameters()) for name in ("critic", "actor")}
    job = live | dict(zip("ab", optimizers.values(), strict=True))
    load(state, job)
    for name, optimizer in optimizers.items():
        assert_equal(saved[name], optimizer)
    if not is_nested:
        del state["critic_optimizer"]
        with pytest.raises(MismatchError, match="a and b could each take"):
            load(state, job)


def test_names_of_parameters_need_not_be_the_models_keys(load):
    def build(seed):
        model = nn.Sequential(net(seed), net(seed + 1))
        groups = [{"params": half.named_parameters()} for half in model]
        return {
            "model": model,
            "optimizer": Adam(groups),
            "head": Adam(model[1].named_parameters()),
        }

    saved, live = build(0), build(5)
    stepped(saved["optimizer"], saved["model"])
    saved["head"].step()
    load({name: each.state_dict() for name, each in saved.items()}, live)
    for name in saved:
        assert_equal(saved[name], live[name])


def test_positions_do_not_move_to_other_frozen_weights(load):
    model, live = net(0), net(1)
    model[0].requires_grad_(False)
    live[1].requires_grad_(False)
    optimizer = stepped(Adam(model.parameters()), model)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    with pytest.raises(MismatchError, match="by position"):
        load(state, {"model": live, "optimizer": Adam(live[0].parameters())})


def test_a_loops_own_keys_are_not_misread(load):
    model, live = net(0), net(1)
    state = {
        "model": model.state_dict(),
        "optimizer": stepped(Adam(model.parameters()), model).state_dict(),
        "last_epoch": 3,
        "base_lrs": [0.1],
        "lr_config": {"policy": "step", "step": 30},
    }
    loaded = load(state, {"model": live})
    assert (loaded.step, loaded.metadata["last_epoch"]) == (1, 3)
    assert_equal(model, live)


def test_rename_does_not_part_weights_from_their_positions(load):
    model = net(0)
    optimizer = stepped(Adam(model.parameters()), model)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    live = nn.ModuleDict({"y": nn.Linear(3, 3), "x": nn.Linear(3, 3)})
    job = {"model": live, "optimizer": Adam(live.parameters())}
    with pytest.raises(MismatchError, match="each other's places"):
        load(state, job, rename={"0": "x", "1": "y"})
    load(state, job, rename={"0": "y", "1": "x"})
    assert_equal(optimizer, job["optimizer"])
    halves = [Adam(each.parameters()) for each in live.values()]
    state["optimizer"] = stepped(Adam(model[0].parameters()), model).state_dict()
    with pytest.raises(MismatchError, match="only one for several"):
        load(state, {**job, "optimizer": halves}, rename={"0": "y", "1": "x"})


class Loop:
    def __init__(self, seed, optimizer=Adam):
        self.model, self.more = net(seed), {"epoch": 0}
        self.optimizer = optimizer(self.model.parameters())

    def state_dict(self):
        both = {"model": self.model, "optimizer": self.optimizer}
        return {name: each.state_dict() for name, each in both.items()} | self.more

    def load_state_dict(self, state):
        self.model.load_state_dict(state.pop("model"))
        self.optimizer.load_state_dict(state.pop("optimizer"))
        self.more = state


def test_a_wrapper_gets_all_that_it_saved(load):
    saved, live = Loop(0), Loop(1)
    stepped(saved.optimizer, saved.model)
    saved.more = {"epoch": 7, "best": 0.5, "running": torch.ones(2)}
    load({"loop": saved.state_dict()}, {"loop": live})
    torch.testing.assert_close(live.more, saved.more)
    load(saved.state_dict(), {"loop": (live := Loop(1))})
    assert live.more["epoch"] == 7
    assert_equal(saved.optimizer, live.optimizer)
    with pytest.raises(MismatchError, match="Types differ"):
        load(saved.state_dict(), {"loop": Loop(1, torch.optim.SGD)})


def test_a_refused_load_leaves_no_dummy_step(load):
    optimizer = Adam((model := net(0)).parameters())
    with pytest.raises(MismatchError):
        load(nn.Linear(2, 2).state_dict(), {"app": AppState(model, optimizer)})
    assert not optimizer.state


class Doubled(nn.Linear):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *args):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}weight"] = 2 * state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, metadata, *args)


@pytest.mark.parametrize("old", [nn.Linear, Doubled])
def test_a_module_learns_which_version_saved_it(load, old):
    state = nn.Sequential(old(2, 2)).state_dict()
    theirs, ours = (nn.Sequential(Doubled(2, 2)) for _ in range(2))
    theirs.load_state_dict(state)
    load({"model": state}, {"model": ours})
    assert_equal(theirs, ours)


def test_a_weight_that_is_not_unpickled_is_never_dropped_in_silence(tmp_path):
    state = net(0).state_dict()
    state["0.weight"] = state["0.weight"].to_sparse()
    torch.save(state, path := str(tmp_path / "old.pt"))
    for command in ("copy", "export"):
        result = CliRunner().invoke(app, [command, path, str(tmp_path / command)])
        assert (result.exit_code, f"Cannot {command} model" in result.output) == (
            4,
            True,
        )
    result = CliRunner().invoke(app, ["diff", path, path])
    assert (result.exit_code, "not compared" in result.output) == (1, True)


def test_a_few_bytes_cannot_stand_for_vast_weights(tmp_path):
    torch.save({"w": torch.zeros(1).expand(1 << 15, 1 << 15)}, tmp_path / "old.pt")
    with pytest.raises(DamagedCheckpointError, match="expanded tensors"):
        open_checkpoint(tmp_path / "old.pt")


def test_a_number_in_a_name_is_not_taken_for_the_updates(tmp_path):
    optimizer = stepped(Adam((model := net(0)).parameters()), model)
    (tmp_path / "step_23").mkdir()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, tmp_path / "step_23/all.pt")
    loaded = AsyncCheckpointer({"model": model}, tmp_path / "run").load(tmp_path)
    assert loaded.step == 1
    assert "The 23 in its name" in loaded.notes[0]
