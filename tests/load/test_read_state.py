"""``Checkpoint.read_state`` against what the live objects' ``state_dict`` returned."""

import argparse
import copy
from collections import OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from asyncckpt import (
    AsyncCheckpointer,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    MismatchError,
    UnsupportedStateError,
    UsageError,
    open_checkpoint,
    register_codec,
)
from asyncckpt.format import values
from tests.exporting.helpers import flip_last_byte, save
from tests.support.ranks import run_ranks
from tests.support.strategies import TinyLM, build, train_step


class Holder:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def trained(make_optimizer=torch.optim.AdamW):
    model = nn.Linear(3, 2)
    groups = [{"params": [model.weight]}, {"params": [model.bias], "lr": 0.5}]
    optimizer = make_optimizer(groups, lr=torch.tensor(0.1))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    scheduler.step()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    return {"model": model, "optimizer": optimizer, "lr": scheduler, "scaler": scaler}


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
def test_a_scheduler_a_scaler_and_an_optimizers_groups(tmp_path, optimizer):
    job = trained(optimizer)
    save(job, tmp_path)
    checkpoint = open_checkpoint(tmp_path)
    for name in ("lr", "scaler"):
        assert checkpoint.read_state(name) == job[name].state_dict()
    weight, bias = job["optimizer"].state_dict()["param_groups"]
    expected = [
        weight | {"params": ["model/weight"]},
        bias | {"params": ["model/bias"]},
    ]
    assert checkpoint.read_state("optimizer") == {"param_groups": expected}


def test_an_object_with_tensors_and_every_kind_of_container(tmp_path):
    shared = torch.randn(3, 5).bfloat16().t()
    plain = {"seen": {1, 2}, 7: deque([(1.5, None)], 3), "path": Path("a")}
    tensors = OrderedDict(
        one=shared, deep=[{"two": shared}], sparse=torch.eye(3).to_sparse_csr()
    )
    array = np.arange(20_000.0)
    state = {"plain": plain, "tensors": tensors, "array": array}
    found = save({"a@b": Holder(state)}, tmp_path).read_state("a@b")
    assert found["plain"] == plain
    assert type(found["tensors"]) is OrderedDict
    torch.testing.assert_close(found["tensors"], tensors, rtol=0, atol=0)
    assert found["tensors"]["one"] is found["tensors"]["deep"][0]["two"]
    np.testing.assert_array_equal(found["array"], array)


def test_a_list_of_parts_gives_a_list(tmp_path):
    states = [{"sum": torch.tensor(n), "n": n} for n in (1, 2)]
    checkpoint = save({"meter": list(map(Holder, states))}, tmp_path)
    assert checkpoint.read_state("meter") == states


def test_wrong_names_and_damage(tmp_path):
    checkpoint = save(trained(), tmp_path / "a")
    for name in ("scheduler", "scheduler@0", None):
        with pytest.raises(
            CheckpointNotFoundError, match="'optimizer', 'lr', 'scaler'"
        ):
            checkpoint.read_state(name)
    with pytest.raises(CheckpointNotFoundError, match="ranks are 0 to 0"):
        checkpoint.read_state("lr@1")
    with pytest.raises(UsageError, match=r"read\('model/"):
        checkpoint.read_state("model")
    checkpoint = save({"meter": Holder(torch.ones(9999))}, tmp_path / "b")
    flip_last_byte(checkpoint)
    with pytest.raises(DamagedCheckpointError, match=checkpoint.path):
        checkpoint.read_state("meter")


def test_no_class_is_built_unless_the_program_registers_it(tmp_path, monkeypatch):
    from torch.testing._internal.two_tensor import TwoTensor

    class Point:
        def __init__(self, x):
            self.x = x

    monkeypatch.setattr(values, "_codecs", {})
    monkeypatch.setattr(values, "_codec_types", {})
    register_codec(Point, lambda point: [point.x], lambda each: Point(*each))
    pair = TwoTensor(torch.ones(2), torch.ones(2))
    checkpoint = save({"point": Holder(Point(3)), "pair": Holder([pair])}, tmp_path)
    assert checkpoint.read_state("point").x == 3
    values._codec_types.clear()
    assert checkpoint.read_state("point") == [3]
    with pytest.raises(UnsupportedStateError, match=r"TwoTensor.* pair/0/a"):
        checkpoint.read_state("pair")


def test_another_tools_checkpoint(tmp_path):
    job = trained()
    state = {name: each.state_dict() for name, each in job.items()}
    state["ema"] = {
        "decay": 0.5,
        "shadow": [torch.ones(2)],
        "args": argparse.Namespace(),
    }
    torch.save(state, tmp_path / "loop.pt")
    checkpoint = open_checkpoint(tmp_path / "loop.pt")
    assert checkpoint.read_state("scheduler") == state["lr"]
    assert checkpoint.read_state("scaler") == state["scaler"]
    groups = checkpoint.read_state("optimizer")["param_groups"]
    assert [g["lr"] for g in groups] == [g["lr"] for g in job["optimizer"].param_groups]
    ema = checkpoint.read_state("ema")
    assert ema["shadow"][0].tolist() == [1, 1]
    assert ema["args"] == "<not unpickled> argparse.Namespace"


def save_ranks(root):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    whole = distribute_tensor(torch.arange(7.0), mesh, [Shard(0)])
    job = {"meter": Holder({"rank": rank, "own": torch.tensor(rank), "whole": whole})}
    save(job, root / "ranks")
    stage = nn.ModuleDict({str(rank): nn.Linear(2, 2)})
    optimizer = torch.optim.SGD(stage.parameters(), lr=1 + rank)
    job = {"model": stage, "optimizer": optimizer, "same": Holder({"n": 1})}
    save(job | ({"last": Holder({"loss": 2})} if rank else {}), root / "stages")


def test_each_ranks_state_and_sharded_tensors(tmp_path):
    run_ranks(2, save_ranks, tmp_path)
    checkpoint = open_checkpoint(tmp_path / "ranks")
    for name, rank in (("meter", 0), ("meter@1", 1)):
        found = checkpoint.read_state(name)
        assert torch.equal(found.pop("whole"), torch.arange(7.0))
        assert found == {"rank": rank, "own": rank}
    stages = open_checkpoint(tmp_path / "stages")
    assert (stages.read_state("same"), stages.read_state("last")) == (
        {"n": 1},
        {"loss": 2},
    )
    with pytest.raises(CheckpointNotFoundError, match="Rank 0 saved no last"):
        stages.read_state("last@0")
    with pytest.raises(MismatchError, match="'optimizer@0', 'optimizer@1'"):
        stages.read_state("optimizer")
    [group] = stages.read_state("optimizer@1")["param_groups"]
    assert (group["lr"], group["params"]) == (2, ["model/1.weight", "model/1.bias"])


def save_strategy(root, strategy):
    job = build(strategy)
    train_step(*job[:4], next(iter(job[4])))
    job[0].register_for_checkpointing(Holder({"n": torch.arange(3)}))
    AsyncCheckpointer(job[0], root / "ours").save(1).result()
    job[0].save_state(root / "theirs")
    return copy.deepcopy(job[3].state_dict())


@pytest.mark.long
@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp1_flat", "fsdp2", "zero1", "zero3"])
def test_each_strategy_and_its_own_save_state(tmp_path, strategy):
    expected = run_ranks(2, save_strategy, tmp_path, strategy, timeout=280)[0]
    for checkpoint in map(open_checkpoint, (tmp_path / "ours", tmp_path / "theirs")):
        assert checkpoint.read_state("scheduler") == expected
        assert checkpoint.read_state("object")["n"].tolist() == [0, 1, 2]
        groups = checkpoint.read_state("optimizer")["param_groups"]
        assert [group["lr"] for group in groups] == expected["_last_lr"]
        params = [name for group in groups for name in group["params"]]
        assert len(params) == len(list(TinyLM().parameters()))
        states = [checkpoint.read_state(f"rng@{rank}") for rank in (0, 1)]
        assert str(states[0]) != str(states[1])
