"""Ranks that hold different layers are never taken for one another."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from asyncckpt import AsyncCheckpointer, MismatchError
from tests.cli.conftest import cli
from tests.support.ranks import run_ranks


class Stage:
    """Some of a model's layers, behind a wrapper that forgives missing keys."""

    def __init__(self, numbers):
        self.layers = nn.ModuleDict({str(n): nn.Linear(3, 3) for n in numbers})

    def state_dict(self):
        return self.layers.state_dict()

    def load_state_dict(self, state):
        self.layers.load_state_dict(state, strict=False)


class StageOfCopies(Stage):
    """Its tensors cannot be recognised as weights."""

    def state_dict(self):
        return {key: value.clone() for key, value in super().state_dict().items()}


class Renumbered(StageOfCopies):
    """Each stage counts its layers from 0."""

    def __init__(self, numbers):
        super().__init__(range(len(numbers)))


def own(kind, split):
    return kind(split[dist.get_rank() if dist.is_initialized() else 0])


def save(path, kind):
    """Between steps 1 and 2 only the second stage changes."""
    stage = own(kind, [(0, 1), (2, 3)])
    with AsyncCheckpointer({"model": stage}, path) as checkpointer:
        checkpointer.save(1)
        if "3" in stage.layers:
            stage.layers["3"].bias.data[0] += 1
        checkpointer.save(2)
    return stage.state_dict()


def load(path, kind, split):
    stage = own(kind, split)
    before = {key: value.clone() for key, value in stage.state_dict().items()}
    try:
        AsyncCheckpointer({"model": stage}, path).load()
    except MismatchError as error:
        torch.testing.assert_close(stage.state_dict(), before, rtol=0, atol=0)
        return str(error)
    return stage.state_dict()


@pytest.fixture(scope="module", params=[Stage, StageOfCopies])
def saved(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("stages")
    return path, request.param, run_ranks(2, save, path, request.param)


def test_the_same_split_resumes(saved):
    path, kind, states = saved
    loaded = run_ranks(2, load, path, kind, [(0, 1), (2, 3)])
    torch.testing.assert_close(loaded, states, rtol=0, atol=0)


@pytest.mark.parametrize("split", [[(0, 1, 2, 3)], [(0, 1, 2), (3,)]], ids=["4", "3+1"])
def test_another_split_is_filled_by_key(saved, split):
    path, kind, (first, second) = saved
    loaded = run_ranks(len(split), load, path, kind, split)
    found = {key: value for state in loaded for key, value in state.items()}
    torch.testing.assert_close(found, {**first, **second}, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("split", "named"),
    [
        ([(0, 1, 2)], "Only in the checkpoint:\n  model/3.weight"),
        ([(0, 1, 2), (3, 4)], "Not in the checkpoint:\n  model/4.weight"),
    ],
    ids=["fewer", "more"],
)
def test_layers_that_only_one_side_has_are_refused_by_name(saved, split, named):
    for error in run_ranks(len(split), load, *saved[:2], split):
        assert named in error


def test_stages_under_the_same_keys_are_not_taken_for_the_whole(tmp_path):
    run_ranks(2, save, tmp_path, Renumbered)
    (error,) = run_ranks(0, load, tmp_path, Renumbered, [(0, 1, 2, 3)])
    assert "model/2.weight" in error


def test_diff_compares_every_rank(saved):
    path = saved[0]
    outcome = cli("diff", path, "--json")
    (found,) = outcome.json["differences"]
    assert (outcome.code, found["name"], found["rank"]) == (1, "model/3.bias", 1)
    assert "1 of 3 values, on rank 1" in cli("diff", path).out
    assert cli("diff", path, path).code == 0


def test_diff_does_not_take_one_stage_for_the_whole(saved, tmp_path):
    path, kind, states = saved
    first = kind((0, 1))
    first.load_state_dict(states[0])
    AsyncCheckpointer({"model": first}, tmp_path).save(2).result()
    outcome = cli("diff", path, tmp_path, "--only", "model")
    assert (outcome.code, "model/3.bias" in outcome.out) == (1, True)
