"""Pipelines with colliding names, odd optimizers, drifting replicas or wrong models."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from asyncckpt import (
    AsyncCheckpointer,
    MismatchError,
    UnsupportedStateError,
    UsageError,
    open_checkpoint,
)
from tests.cli.conftest import cli
from tests.support.pipelines import Job, Plan, assert_same
from tests.support.ranks import run_ranks

APART = "only in the layout that saved it"


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), 0.01)


def saved(path, plan, make_optimizer=adamw, **options):
    job = Job(plan, 0, make_optimizer)
    job.step(0)
    AsyncCheckpointer(job.source, path, **options).save(1).result().verify()
    return job


def loaded(path, plan, make_optimizer=adamw, **options):
    job = Job(plan, 1, make_optimizer)
    AsyncCheckpointer(job.source, path).load(**options)
    return job


def assert_refused(path, plan, text, make_optimizer=adamw, **options):
    job = Job(plan, 1, make_optimizer)
    before = job.gather()
    with pytest.raises(MismatchError, match=text):
        AsyncCheckpointer(job.source, path).load(**options)
    assert_same(job.gather(), before)


def colliding_names_resume_in_their_layout_and_elsewhere_by_rename(path):
    for data in ("", "fsdp", "ddp"):
        plan = Plan((2, 2), pp=2, data=data, renumbered=True)
        wanted = saved(at := path / f"in-{data}", plan).gather()
        assert_same(loaded(at, plan).gather(), wanted)
        assert_refused(
            at, Plan(data="fsdp"), rf"(?s){APART}.*model/layers\.0\.up\.weight"
        )
        rename = {"@0": "", "layers.0@2": "layers.2", "layers.1@2": "layers.3"}
        for other in (Plan(data="fsdp"), Plan((1, 3), pp=2)):
            assert_same(loaded(at, other, rename=rename).gather(), wanted)
        checkpoint, name = open_checkpoint(at), "model/layers.1.up.weight"
        assert checkpoint.read(f"{name}@3").equal(wanted["model/layers.3.up.weight"])
        with pytest.raises(MismatchError, match=f"read '{name}@0'"):
            checkpoint.read(name)
        assert_refused(at, Plan(), r"Ranks 0, 2 held .* 'layers\.0@2'")
        same_stage = {key.replace("@2", "@1"): new for key, new in rename.items()}
        assert_refused(at, Plan(), "all that rank 2 held of model", rename=same_stage)
        assert cli("inspect", at, "--json").json["stages"] == [0, 2]
        twice = {"layers.0@0": "layers.0", "layers.0@2": "layers.0"}
        with pytest.raises(UsageError, match="rename gives both"):
            loaded(at, plan, rename=twice)


def renumbered_stages_load_a_whole_model_by_a_rename_of_their_own(path):
    wanted = saved(path, Plan(data="fsdp")).gather()
    plan = Plan((1, 3), pp=2, data="fsdp", renumbered=True)
    assert_refused(path, plan, r"Only in the checkpoint:\n  model/layers\.3")
    rename = {f"layers.{n + 1}": f"layers.{n}" for n in range(3)}
    job = loaded(path, plan, rename=rename if dist.get_rank() > 1 else None)
    assert_same(job.gather(), wanted)


def a_stage_that_the_job_lacks_is_reported(path):
    saved(path, Plan((2, 2), pp=2, data="fsdp"))
    job = Job(Plan((2, 2), pp=2, data="fsdp"), 1, adamw)
    first = {"model": Job(Plan((2, 2)), 1).stages[0]}
    with pytest.raises(
        MismatchError, match=r"Only in the checkpoint:\n  model/layers\.2"
    ):
        AsyncCheckpointer(first, path).load(only="model")
    (note,) = AsyncCheckpointer(first, path).load(only="model", strict=False).notes
    assert "model/head.weight" in note
    assert AsyncCheckpointer(job.source, path).load(only="optimizer").notes == ()


def an_optimizer_of_no_known_family_moves_between_stages_of_whole_weights(path):
    wanted = saved(path / "whole", Plan((1, 3), pp=2, data="ddp"), adafactor).gather()
    for plan in (Plan((1, 1, 1, 1), pp=2), Plan(data="ddp")):
        assert_same(loaded(path / "whole", plan, adafactor).gather(), wanted)
    plan = Plan((2, 2), pp=2, data="fsdp")
    assert_refused(path / "whole", plan, APART, adafactor)


def a_tie_whose_copies_have_drifted_is_not_taken_for_one(path):
    saved(path, Plan((2, 2), pp=2, data="fsdp"))
    assert_refused(
        path, Plan(data="fsdp", tied=True), "with unequal values: model/embed"
    )


def a_tie_is_stored_once_with_overlap_too(path):
    plan = Plan((2, 2), pp=2, tied=True)
    wanted = saved(path, plan, overlap=True).gather()
    assert_same(loaded(path, Plan(data="fsdp", tied=True)).gather(), wanted)


def replicas_within_a_stage_that_differ_are_named(path):
    job = Job(Plan((2, 2), pp=2, data="ddp"), 0, adamw)
    if dist.get_rank() == 3:
        job.stages[0].module.head.weight.data += 1
    checkpointer = AsyncCheckpointer(job.source, path)
    checkpointer.save(1).result()
    wanted = [param.clone() for param in job.stages[0].parameters()]
    checkpointer.save(2).result()
    assert "copies of model/head.weight differed" in checkpointer.load(1).notes[0]
    assert checkpointer.load(2).notes == ()
    assert all(map(torch.equal, job.stages[0].parameters(), wanted))


class Average:
    def __init__(self, job, by_name):
        named = {n: p.detach() + 1 for s in job.stages for n, p in s.named_parameters()}
        self.shadows = named if by_name else list(named.values())

    def state_dict(self):
        return {"shadows": self.shadows}

    def load_state_dict(self, state):
        self.shadows = state["shadows"]


def an_objects_tensors_follow_their_stage_or_their_name_but_no_position(path):
    def run(plan, by_name, seed):
        job = Job(plan, seed, adamw)
        average = Average(job, by_name)
        source = {"model": job.stages, "average": average}
        checkpointer = AsyncCheckpointer(source, path / str(by_name))
        checkpointer.load() if seed else checkpointer.save(1).result()
        torch.testing.assert_close(average.shadows, Average(job, by_name).shadows)

    for by_name in (True, False):
        run(Plan((2, 2), pp=2), by_name, 0)
        run(Plan((2, 2), pp=2), by_name, 1)
    run(Plan((1, 3), pp=2), True, 1)
    with pytest.raises(MismatchError, match=rf"(?s){APART}.*average/shadows/0"):
        run(Plan((1, 3), pp=2), False, 1)


def fsdp1_stages_resume_and_load_elsewhere(path):
    def build(seed):
        job = Job(Plan((2, 2), pp=2, data="fsdp1"), seed, adamw)
        given = (
            torch.ones(2, 5, 7) if job.pp_rank else torch.ones(2, 5, dtype=torch.long)
        )

        def step():
            loss = job.stages[0](given).square().sum()
            loss.backward()
            job.optimizers[0].step()
            job.optimizers[0].zero_grad()
            return loss.item()

        return job, step

    job, step = build(0)
    step()
    AsyncCheckpointer(job.source, path).save(1).result().verify()
    with job.stages[0].summon_full_params(job.stages[0]):
        wanted = {n: p.clone() for n, p in job.stages[0].named_parameters()}
    losses = [step(), step()]
    found = loaded(path, Plan(data="fsdp")).gather()
    assert all(found[f"model/{name}"].equal(value) for name, value in wanted.items())
    job, step = build(1)
    AsyncCheckpointer(job.source, path).load()
    assert [step(), step()] == losses


def renumbered_fsdp1_stages_keep_their_moments_under_rename(path):
    job = Job(Plan((2, 2), pp=2, data="fsdp1", renumbered=True), 0, adamw)
    given = torch.ones(2, 5, 7) if job.pp_rank else torch.ones(2, 5, dtype=torch.long)
    job.stages[0](given).square().sum().backward()
    job.optimizers[0].step()
    AsyncCheckpointer(job.source, path).save(1).result()
    moments = (state["exp_avg"] for state in job.optimizers[0].state.values())
    dist.all_reduce(total := sum(moment.double().abs().sum() for moment in moments))
    rename = {"@0": "", "layers.0@2": "layers.2", "layers.1@2": "layers.3"}
    (whole,) = loaded(path, Plan(), rename=rename).optimizers
    assert len(whole.state) == len(whole.param_groups[0]["params"])
    assert all(state["step"] == 1 for state in whole.state.values())
    found = sum(state["exp_avg"].double().abs().sum() for state in whole.state.values())
    torch.testing.assert_close(found, total)


def the_data_goes_on_from_the_same_sample_in_another_split(path):
    def batches(plan, resumes):
        job, ways = Job(plan, 0, adamw), dist.get_world_size() // plan.pp
        sampler = DistributedSampler(range(64), ways, dist.get_rank() % ways, False)
        checkpointer = AsyncCheckpointer(job.source, path)
        if resumes:
            checkpointer.load()
        loader = DataLoader(range(64), 8 // ways, sampler=sampler)
        return checkpointer, checkpointer.batches(loader)

    checkpointer, stream = batches(Plan((2, 2), pp=2, data="fsdp"), False)
    next(stream), next(stream)
    checkpointer.save(2).result()
    del stream  # or the position would go back to its loader
    for plan in (Plan(data="fsdp"), Plan((1, 1, 1, 1), pp=4)):
        seen = [None] * dist.get_world_size()
        dist.all_gather_object(seen, next(batches(plan, True)[1]).tolist())
        assert sorted({n for batch in seen for n in batch}) == list(range(16, 24)), seen


def unequal_copies_do_not_become_the_shards_or_replicas_of_a_stage(path):
    job = Job(Plan((2, 2), pp=2), dist.get_rank(), adamw)
    AsyncCheckpointer(job.source, path).save(1).result()
    for data in ("fsdp", "ddp"):
        assert_refused(path, Plan((2, 2), pp=2, data=data), APART)


CASES = (
    colliding_names_resume_in_their_layout_and_elsewhere_by_rename,
    renumbered_stages_load_a_whole_model_by_a_rename_of_their_own,
    a_stage_that_the_job_lacks_is_reported,
    an_optimizer_of_no_known_family_moves_between_stages_of_whole_weights,
    a_tie_whose_copies_have_drifted_is_not_taken_for_one,
    a_tie_is_stored_once_with_overlap_too,
    replicas_within_a_stage_that_differ_are_named,
    an_objects_tensors_follow_their_stage_or_their_name_but_no_position,
    fsdp1_stages_resume_and_load_elsewhere,
    renumbered_fsdp1_stages_keep_their_moments_under_rename,
    unequal_copies_do_not_become_the_shards_or_replicas_of_a_stage,
    the_data_goes_on_from_the_same_sample_in_another_split,
)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_on_four_ranks(case, tmp_path):
    run_ranks(4, case, tmp_path)


def test_parts_on_one_rank_may_repeat_a_name_only_for_equal_tensors(tmp_path):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    checkpointer = AsyncCheckpointer({"model": [first, second]}, tmp_path)
    with pytest.raises(UnsupportedStateError, match="called model/weight, model/bias"):
        checkpointer.save(1)
    second.load_state_dict(first.state_dict())
    checkpointer.save(2).result()
    parts = [nn.Linear(2, 2), nn.Linear(2, 2)]
    AsyncCheckpointer({"model": parts}, tmp_path).load()
    assert all(part.weight.equal(first.weight) for part in parts)


def test_a_list_may_hold_optimizers_of_several_classes(tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        model = nn.Linear(3, 3)
        optimizers = [
            torch.optim.Muon([model.weight], 0.1),
            torch.optim.AdamW([model.bias], 0.01),
        ][:: 1 - 2 * seed]
        schedulers = [torch.optim.lr_scheduler.StepLR(each, 2) for each in optimizers]

        def step():
            model(torch.ones(3)).square().sum().backward()
            for each in (*optimizers, *schedulers):
                each.step()
            model.zero_grad()
            return [param.tolist() for param in model.parameters()]

        source = {"model": model, "optimizer": optimizers, "scheduler": schedulers}
        return AsyncCheckpointer(source, tmp_path), step

    checkpointer, step = build(0)
    step()
    checkpointer.save(1).result()
    wanted = [step(), step()]
    checkpointer, step = build(1)  # with its lists the other way round
    assert checkpointer.load().notes == ()
    assert [step(), step()] == wanted


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ([], "an empty list"),
        ([nn.Linear(1, 1), 3], "holds a int"),
        ([nn.Linear(1, 1), adamw(nn.Linear(1, 1))], "kinds model and optimizer"),
    ],
)
def test_a_list_that_is_no_list_of_parts_is_refused(tmp_path, value, text):
    with pytest.raises(UsageError, match=text):
        AsyncCheckpointer({"model": value}, tmp_path)


@pytest.mark.parametrize(
    ("rename", "text"),
    [
        (["a"], "rename must map"),
        ({"a": 1}, "rename must map"),
        ({"a@1": ""}, "by 1 r"),
    ],
)
def test_a_rename_that_cannot_be_is_refused(tmp_path, rename, text):
    checkpointer = AsyncCheckpointer({"model": nn.Linear(1, 1)}, tmp_path)
    checkpointer.save(1)
    with pytest.raises(UsageError, match=text):
        checkpointer.load(rename=rename)


def test_rename_takes_whole_words_and_may_swap_add_or_strip_a_prefix(tmp_path):
    def layers(*names):
        return nn.ModuleDict({name: nn.Linear(1, 1) for name in names})

    first = nn.ModuleDict({"net": layers("1", "10", "2")})
    AsyncCheckpointer({"model": first}, tmp_path).save(1).result()
    model = layers("1", "10", "2")
    rename = {"net.": "", "net.1": "2", "net.2": "1"}
    AsyncCheckpointer({"model": model}, tmp_path).load(rename=rename)
    for old, new in (("1", "2"), ("2", "1"), ("10", "10")):
        assert model[new].weight.equal(first["net"][old].weight)
