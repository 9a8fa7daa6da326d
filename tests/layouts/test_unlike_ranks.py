"""State that differs from rank to rank, or from part to part, goes to no other."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from asyncckpt import AsyncCheckpointer, MismatchError, UnsupportedStateError, export
from tests.support.ranks import run_ranks

APART = "only in the layout that saved it"


def save(source, path):
    AsyncCheckpointer(source, path).save(1).result()


def load(source, path, **options):
    return AsyncCheckpointer(source, path).load(**options).notes


def stage(numbers, *, renumbered=False):
    """Each layer's weight holds its number."""
    layers = nn.ModuleDict()
    for at, number in enumerate(numbers):
        layers[str(at if renumbered else number)] = layer = nn.Linear(4, 4, bias=False)
        layer.weight.data.fill_(number)
    return layers


def firsts(tensors):
    return [tensor.flatten()[0].item() for tensor in tensors]


class Box:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Wrapper:
    def __init__(self, **held):
        self.held = held

    def state_dict(self):
        return {key: each.state_dict() for key, each in self.held.items()}

    def load_state_dict(self, state):
        for key, each in self.held.items():
            each.load_state_dict(state[key])


def a_tensor_that_only_one_rank_had_stays_its_own(path, rank):
    for has_model in (True, False):

        def build(has_model=has_model):
            box = Box(hidden=torch.zeros(2), queue=[torch.zeros(2) for _ in range(3)])
            model = DistributedDataParallel(nn.BatchNorm1d(4), broadcast_buffers=False)
            return {
                "box": box,
                "count": Box(seen=0),
                **({"model": model} if has_model else {}),
            }

        saved, loaded = build(), build()
        saved["count"].state["seen"] = 100 + rank
        saved["box"].state = {
            "hidden": None if rank else torch.ones(2),
            "queue": [torch.full((2,), 10.0 * rank + n) for n in range(3 - rank)],
        }
        if has_model:
            saved["model"].module.running_mean.fill_(rank)
        save(saved, path / str(has_model))
        load(loaded, path / str(has_model))
        for name, each in saved.items():
            assert repr(loaded[name].state_dict()) == repr(each.state_dict()), name


def an_idle_expert_gets_no_state_from_its_namesake(path, rank):
    def build():
        model = stage([rank, rank + 5], renumbered=True)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    saved, loaded = build(), build()
    for weight in list(saved["model"].parameters())[: rank + 1]:
        weight.grad = torch.full_like(weight, rank + 1)
    saved["optimizer"].step()
    save(saved, path)
    load(loaded, path)
    states = [each["optimizer"].state_dict()["state"] for each in (loaded, saved)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def renumbered_stages_of_other_lengths_are_refused(path, rank):
    save({"model": stage([(0, 1), (2, 3, 4)][rank], renumbered=True)}, path)
    with pytest.raises(MismatchError, match=APART):
        load({"model": stage(range(3 - rank))}, path)


def rename_takes_a_tensor_that_happens_to_be_equal_on_both_stages(path, rank):
    model = stage([rank, 7, 9][: rank + 2], renumbered=True)
    save({"model": model}, path)
    whole = stage([-1] * 5, renumbered=True)
    load({"model": whole}, path, rename={"@0": "", "0@1": "2", "1@1": "3", "2@1": "4"})
    assert firsts(whole.parameters()) == [0, 7, 1, 7, 9]


class ErrorFeedback(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})


def an_unknown_optimizers_state_under_ddp_is_each_ranks_own(path, rank):
    def build():
        model = DistributedDataParallel(stage([1]))
        optimizer = ErrorFeedback(model.parameters())
        state = optimizer.state[next(model.parameters())]
        return {"app": Wrapper(model=model, optimizer=optimizer)}, optimizer, state

    source, _, state = build()
    state["error"] = torch.full((4, 4), float(rank))
    save(source, path)
    source, optimizer, _ = build()
    load(source, path)
    (state,) = optimizer.state.values()
    assert state["error"].unique().tolist() == [rank]


def equal_weights_keep_their_unequal_moments(path, rank):
    def build(numbers):
        model = stage(numbers)
        for weight in model.parameters():
            weight.data.zero_()
            weight.grad = torch.full_like(weight, 2.0 * (rank + 1))
        return {
            "model": model,
            "optimizer": torch.optim.Adam(model.parameters(), 0, (0.5, 0.5)),
        }

    (saved := build([rank]))["optimizer"].step()
    save(saved, path)
    load(whole := build([0, 1]), path)
    assert firsts(s["exp_avg"] for s in whole["optimizer"].state.values()) == [1, 2]


def an_average_that_has_no_keys_yet_loses_no_stage(path, rank):
    model = stage([2 * rank, 2 * rank + 1])
    shadows = {key: value + 1 for key, value in model.state_dict().items()}
    save({"model": model, "ema": Box(**shadows)}, path)
    with pytest.raises(
        MismatchError, match=r"Only in the checkpoint:\n  ema/2\.weight"
    ):
        load({"model": stage(range(4)), "ema": Box()}, path)


class Copies(Wrapper):
    def state_dict(self):
        return {k: v.clone() for k, v in self.held["model"].state_dict().items()}


def one_stages_copies_are_not_exported_as_the_model(path, rank):
    save({"app": Copies(model=stage([rank], renumbered=True))}, path)
    with pytest.raises(
        UnsupportedStateError, match=r"each rank stored a copy of 0\.weight"
    ):
        export(path, path.parent / "exported", model="app")


def a_stage_may_list_more_than_the_store_takes_at_once(path, rank):
    name = f"{rank}" + "long" * 2000
    box = Box(**{f"{name}{n}": torch.zeros(1) for n in range(1100)})
    assert len(AsyncCheckpointer({"box": box}, path).save(1).result().names()) == 2200


CASES = (
    a_tensor_that_only_one_rank_had_stays_its_own,
    an_idle_expert_gets_no_state_from_its_namesake,
    renumbered_stages_of_other_lengths_are_refused,
    rename_takes_a_tensor_that_happens_to_be_equal_on_both_stages,
    an_unknown_optimizers_state_under_ddp_is_each_ranks_own,
    equal_weights_keep_their_unequal_moments,
    an_average_that_has_no_keys_yet_loses_no_stage,
    one_stages_copies_are_not_exported_as_the_model,
    a_stage_may_list_more_than_the_store_takes_at_once,
)


def run_all(root):
    for case in CASES:
        case(root / case.__name__, dist.get_rank())


def test_on_two_ranks(tmp_path):
    run_ranks(2, run_all, tmp_path)


def with_averages(*split):
    stages = [stage(numbers) for numbers in split]
    shadows = ([weight.detach().clone() for weight in s.parameters()] for s in stages)
    return {"model": stages, "ema": [Box(shadows=each) for each in shadows]}


@pytest.mark.parametrize(
    ("saved", "live", "rename"),
    [
        ([range(4)], [(0, 1), (2, 3)], None),
        ([(0, 1), (2, 3)], [(0, 2), (1, 3)], None),
        ([(0, 1)], [(0, 1)], {"0": "1", "1": "0"}),
    ],
    ids=["more parts", "other parts", "renamed"],
)
def test_an_average_by_position_is_refused_once_positions_change(
    tmp_path, saved, live, rename
):
    save(with_averages(*saved), tmp_path)
    assert load(with_averages(*saved), tmp_path, rename={"": ""}) == ()
    with pytest.raises(MismatchError, match=rf"(?s){APART}.*ema/shadows/0"):
        load(with_averages(*live), tmp_path, rename=rename)


class Resetting(Wrapper):
    def load_state_dict(self, state):
        self.held["model"].reset_parameters()
        super().load_state_dict(state)


def test_an_object_that_clears_its_weights_first_still_gets_them(tmp_path):
    saved, loaded = (Resetting(model=nn.Linear(2, 2)) for _ in range(2))
    save({"app": saved}, tmp_path)
    load({"app": loaded}, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_sparse_tensor_beside_a_wrapped_model_does_not_stop_its_export(tmp_path):
    app = Wrapper(model=stage([1]), rest=Box(mask=torch.eye(2).to_sparse()))
    save({"app": app}, tmp_path / "run")
    assert len(export(tmp_path / "run", tmp_path / "exported", model="app")) == 1
