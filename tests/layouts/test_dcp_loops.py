"""Wrappers written for DCP are cut anew and filled in place, as by its own load."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from asyncckpt import AsyncCheckpointer, MismatchError, open_checkpoint
from tests.support.dcp_loops import AppState, Models, Optimizers
from tests.support.pipelines import Job, Plan, assert_same
from tests.support.ranks import run_ranks
from tests.support.versions import is_older

PLANS = {
    0: [Plan(), Plan((1, 3))],
    2: [Plan(data="fsdp"), Plan(data="ddp"), Plan((1, 1, 1, 1), pp=2)],
    4: [Plan((3, 1), pp=2, data="fsdp", ep=2), Plan((2, 2), pp=2, data="ddp")],
}
ALL = [(ranks, plan) for ranks, plans in PLANS.items() for plan in plans]
FORMS = ("nested", "flat")


def source_of(job, form):
    if form == "nested":
        pairs = zip(job.stages, job.optimizers, strict=True)
        return {"app": [AppState(*pair) for pair in pairs]}
    return {
        "model": Models(job.stages),
        "optimizer": Optimizers(job.stages, job.optimizers),
    }


def without_schedule(plan, seed):
    job = Job(plan, seed)
    for scheduler in job.schedulers:
        scheduler.step = lambda: None
    return job


def save_all(root, ranks):
    found = {}
    for plan in PLANS[ranks]:
        job = without_schedule(plan, 0)
        job.step(0)
        for group in (
            g for optimizer in job.optimizers for g in optimizer.param_groups
        ):
            group["lr"] /= 2
        for form in FORMS:
            AsyncCheckpointer(
                source_of(job, form), root / f"{ranks}-{plan}-{form}"
            ).save(1).result()
        state = job.gather()
        job.step(1)
        found[ranks, plan] = state, job.gather()
    return found


def addresses(job):
    tensors = [p for stage in job.stages for p in stage.parameters()]
    if is_older("torch", "2.10"):  # Its FSDP2 pads a shard anew at each load.
        tensors = []
    tensors += (t for o in job.optimizers for s in o.state.values() for t in s.values())
    return [(t.to_local() if isinstance(t, DTensor) else t).data_ptr() for t in tensors]


def load_all(root, ranks):
    saved = pickle.loads((root / "expected").read_bytes())
    for plan in PLANS[ranks]:
        at = ALL.index((ranks, plan))
        for shift, form in enumerate(FORMS, 2):
            job = without_schedule(plan, 1)
            others = [ALL[(at + shift) % len(ALL)]] if ranks else ALL
            for number, key in enumerate([(ranks, plan), *others]):
                label, before = f"{key} into {plan}, {form}", addresses(job)
                path = root / f"{key[0]}-{key[1]}-{form}"
                AsyncCheckpointer(source_of(job, form), path).load()
                assert_same(job.gather(), saved[key][0], label)
                assert not number or addresses(job) == before, label
                job.step(1)
                if not number:
                    assert_same(job.gather(), saved[key][1], label)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, found = tmp_path_factory.mktemp("dcp"), {}
    for ranks in PLANS:
        found |= run_ranks(ranks, save_all, root, ranks)[0]
    (root / "expected").write_bytes(pickle.dumps(found))
    return root


@pytest.mark.parametrize("ranks", PLANS)
def test_each_layout_resumes_exactly_and_loads_the_others(root, ranks):
    run_ranks(ranks, load_all, root, ranks)


def test_replicas_behind_a_wrapper_are_stored_once(root):
    one, two = (open_checkpoint(root / f"{n}-{p}-nested") for n, p in (ALL[0], ALL[3]))
    assert two.nbytes < one.nbytes + 1000


def move_ties(root):
    staged, whole = Plan((2, 2), pp=2, tied=True), Plan(data="fsdp", tied=True)
    for form in FORMS:
        for number, (one, other) in enumerate([(staged, whole), (whole, staged)]):
            saved, loaded = without_schedule(one, 0), without_schedule(other, 1)
            saved.step(0)
            path = root / f"{form}{number}"
            AsyncCheckpointer(source_of(saved, form), path).save(1).result()
            AsyncCheckpointer(source_of(loaded, form), path).load()
            assert_same(loaded.gather(), saved.gather(), path.name)
        apart = {"model": Models(Job(Plan((2, 2), pp=2)).stages)}
        AsyncCheckpointer(apart, root / form).save(1).result()
        with pytest.raises(MismatchError, match=r"unequal values: model/embed\.weight"):
            AsyncCheckpointer({"model": Models(Job(whole).stages)}, root / form).load()


def test_equal_tied_weights_move_with_their_moments_and_unequal_ones_do_not(tmp_path):
    run_ranks(2, move_ties, tmp_path)


class Watched(AppState):
    def state_dict(self):
        self.returned = super().state_dict()
        return self.returned

    def load_state_dict(self, state):
        self.given = state
        super().load_state_dict(state)


def load_beside_dcp(root):
    trained = without_schedule(Plan(data="fsdp", ep=2, tied=True), 0)
    trained.step(0)
    source = {"app": Watched(*trained.stages, *trained.optimizers)}
    dcp.save(source, checkpoint_id=root / "theirs")
    AsyncCheckpointer(source, root / "ours").save(1).result()
    theirs, ours = (without_schedule(Plan(data="fsdp", tied=True), 1) for _ in range(2))
    app = Watched(*ours.stages, *ours.optimizers)
    AsyncCheckpointer({"app": app}, root / "ours").load()
    assert_same(ours.gather(), trained.gather())
    given, returned = (s["optim"]["state"] for s in (app.given, app.returned))
    assert all(
        given[n][k] is t for n, state in returned.items() for k, t in state.items()
    )
    name = "layers.1.experts.up"
    assert app.given["model"][name] is app.returned["model"][name]
    dcp.load(
        {"app": {"model": Models(theirs.stages).state_dict()}},
        checkpoint_id=root / "theirs",
    )
    for one, other in zip(
        *(job.stages[0].parameters() for job in (ours, theirs)), strict=True
    ):
        assert one.to_local().equal(other.to_local())


def test_the_object_is_handed_its_own_tensors_with_what_dcp_reads(tmp_path):
    run_ranks(2, load_beside_dcp, tmp_path)


class Best(Stateful):
    """It starts out with the model's own tensors, as if they were the best so far."""

    def __init__(self, model):
        self.model, self.weights = model, model.state_dict()

    def state_dict(self):
        return {"now": self.model.state_dict(), "best": self.weights}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["now"])
        self.weights = state["best"]


@pytest.mark.parametrize("with_model", [False, True])
def test_memory_that_two_keys_share_is_not_filled_in_place(tmp_path, with_model):
    def build():
        best = Best(nn.Linear(2, 2))
        return best, {"best": best, **({"model": best.model} if with_model else {})}

    saved, source = build()
    saved.weights = {key: value + 1 for key, value in saved.weights.items()}
    AsyncCheckpointer(source, tmp_path).save(1).result()
    loaded, source = build()
    AsyncCheckpointer(source, tmp_path).load()
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_rename_reaches_the_keys_of_weights_moments_and_groups(root, form):
    job = without_schedule(Plan(), 1)
    stage = job.stages[0]
    job.stages[0] = outer = nn.ModuleDict({"net": stage})
    checkpointer = AsyncCheckpointer(
        source_of(job, form), root / f"{ALL[5][0]}-{ALL[5][1]}-{form}"
    )
    with pytest.raises(MismatchError, match=r"net\.embed\.weight"):
        checkpointer.load()
    checkpointer.load(rename={"": "net"})
    job.stages[0] = outer["net"]
    assert_same(job.gather(), pickle.loads((root / "expected").read_bytes())[ALL[5]][0])
