"""A loop's own ``torch.save`` dict is fitted to the job, or refused by name."""

import argparse
import copy

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import SGD, Adafactor, Adam, AdamW, NAdam, RMSprop, lr_scheduler

from asyncckpt import (
    AsyncCheckpointer,
    DamagedCheckpointError,
    MismatchError,
    UsageError,
    open_checkpoint,
)
from tests.support.accelerators import forget_accelerate
from tests.support.dcp_loops import AppState, Models, Optimizers
from tests.support.strategies import adamw
from tests.support.tiny import CONTEXT, VOCAB, TinyLM


def steps(optimizer):
    return lr_scheduler.MultiStepLR(optimizer, [2, 4], 0.5)


class Job(dict):
    def __init__(self, seed, optimizer=adamw, scheduler=steps, model=None):
        torch.manual_seed(seed)
        self.model = model() if model else TinyLM(dropout=0.0)
        self.optimizer = optimizer(self.model)
        self.scheduler = scheduler(self.optimizer)
        super().__init__(vars(self))

    def train(self, start, stop):
        for step in range(start, stop):
            data = torch.Generator().manual_seed(step)
            batch = torch.randint(VOCAB, (2, CONTEXT + 1), generator=data)
            self.model(batch).backward()
            self.optimizer.step()
            self.scheduler.step()
            self.optimizer.zero_grad()
        return self

    def state(self):
        return copy.deepcopy({name: obj.state_dict() for name, obj in self.items()})


def assert_equal(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_goes_on_alike(saved, resumed):
    assert_equal(saved.train(3, 6).model, resumed.train(3, 6).model)


def assert_refused(load, state, job, match, source=None, **options):
    before = copy.deepcopy(job.model)
    with pytest.raises(MismatchError, match=match):
        load(state, source or job, **options)
    assert_equal(before, job.model)


@pytest.mark.parametrize(
    "optimizer",
    [
        adamw,
        lambda m: AdamW(m.named_parameters(), 0.01, amsgrad=True),
        lambda m: SGD(m.parameters(), 0.1, momentum=0.9),
        lambda m: SGD(m.parameters(), 0.1),
        lambda m: NAdam(m.parameters(), 0.01),
        lambda m: Adafactor(m.parameters(), 0.01),
    ],
)
def test_a_resume_equals_the_uninterrupted_run(load, optimizer):
    saved, resumed = Job(0, optimizer).train(0, 3), Job(1, optimizer)
    loaded = load({**saved.state(), "step": 3, "epoch": 1}, resumed)
    assert (loaded.step, loaded.metadata["epoch"]) == (3, 1)
    assert_goes_on_alike(saved, resumed)


def test_objects_are_found_by_form_whatever_they_are_called(load):
    saved, resumed = Job(0).train(0, 3), Job(1)
    model, optimizer, scheduler = saved.state().values()
    state = {"state_dict": model, "optimizer_states": [optimizer], "lr": [scheduler]}
    state["ema"] = Job(2).model.state_dict()
    loaded = load(
        state, dict(zip(("net", "opt", "rate"), resumed.values(), strict=True))
    )
    assert loaded.step == 3
    assert any("ema was not restored" in note for note in loaded.notes)
    assert_goes_on_alike(saved, resumed)


def test_a_choice_between_two_models_is_never_guessed(load):
    teacher, student, job = Job(0).model, Job(1).model, Job(2)
    state = {"teacher": teacher.state_dict(), "student": student.state_dict()}
    assert_refused(load, state, job, "could be any of teacher, student")
    load(state, {"student": job.model})
    assert_equal(job.model, student)


def test_notes_say_what_the_source_lacks(load):
    saved = Job(0).train(0, 3)
    (note,) = load(saved.model.state_dict(), Job(1)).notes
    assert "has no optimizer, scheduler" in note
    rng, data = load(saved.state(), Job(1)).notes
    assert "No RNG state" in rng
    assert "no position" in data
    assert load(saved.state(), Job(1), only=["model"]).notes == ()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_the_names_of_wrappers_are_dropped(load, prefix):
    saved, resumed = Job(0).train(0, 3), Job(1)
    state = saved.state()
    state["model"] = {prefix + key: value for key, value in state["model"].items()}
    load(state, resumed)
    assert_goes_on_alike(saved, resumed)


def test_a_mismatch_suggests_the_rename_that_mends_it(load):
    saved, resumed = Job(0).train(0, 3), Job(1)
    state = saved.state()
    state["model"] = {f"net.lm.{key}": value for key, value in state["model"].items()}
    match = r"(?s)model/net.lm.embed.*model/embed.weight.*rename=\{'net.lm': ''\}"
    assert_refused(load, state, resumed, match)
    load(state, resumed, rename={"net.lm": ""})
    assert_goes_on_alike(saved, resumed)
    with pytest.raises(UsageError, match="gives both"):
        load(state, resumed, rename={"net.lm.blocks.0": "b", "net.lm.blocks.1": "b"})


def test_our_own_checkpoints_get_the_suggestion_too(tmp_path):
    with AsyncCheckpointer({"model": TinyLM()}, tmp_path) as checkpointer:
        checkpointer.save(1)
    wrapped = AsyncCheckpointer({"model": nn.ModuleDict({"lm": TinyLM()})}, tmp_path)
    with pytest.raises(MismatchError, match=r"rename=\{'': 'lm'\}"):
        wrapped.load()


def test_state_by_position_is_refused_where_positions_have_moved(load):
    state = Job(0).train(0, 3).state()
    one_group = Job(1, lambda model: AdamW(model.parameters()))
    assert_refused(load, state, one_group, r"had \[8, 10\] parameters, and have \[18\]")
    backwards = Job(1)
    backwards.optimizer.param_groups[0]["params"].reverse()
    assert_refused(load, state, backwards, "of other shapes")
    swap = {"blocks.0": "blocks.1", "blocks.1": "blocks.0"}
    assert_refused(load, state, Job(1), "each other's places", rename=swap)


def test_frozen_weights_may_be_in_either_optimizer_alone(load):
    def frozen():
        model = TinyLM(dropout=0.0)
        model.pos.requires_grad_(False)
        return model

    def all_of(model):
        return AdamW(model.parameters())

    def trained(model):
        return AdamW(p for p in model.parameters() if p.requires_grad)

    for one, other in ((all_of, trained), (trained, all_of)):
        saved, resumed = Job(0, one, model=frozen), Job(1, other, model=frozen)
        load(saved.train(0, 3).state(), resumed)
        assert_goes_on_alike(saved, resumed)


@pytest.mark.parametrize(
    ("one", "other"),
    [(AdamW, SGD), (SGD, AdamW), (AdamW, NAdam), (NAdam, Adam), (RMSprop, Adam),
     (AdamW, Adafactor), (Adafactor, AdamW)],
)  # fmt: skip
def test_another_kind_of_optimizer_is_refused(load, one, other):
    saved = Job(0, lambda model: one(model.parameters(), 0.01)).train(0, 1)
    resumed = Job(1, lambda model: other(model.parameters(), 0.01))
    assert_refused(load, saved.state(), resumed, f"is a torch.{other.__name__} here")


def test_another_kind_of_weight_decay_is_noted(load):
    saved = Job(0, lambda m: Adam(m.parameters(), weight_decay=0.1)).train(0, 1)
    resumed = Job(1, lambda m: AdamW(m.parameters(), weight_decay=0.1))
    assert "decayed weights as Adam does" in load(saved.state(), resumed).notes[0]


def test_another_kind_of_scheduler_is_refused(load):
    resumed = Job(1, scheduler=lambda o: lr_scheduler.CosineAnnealingLR(o, 10))
    assert_refused(load, Job(0).state(), resumed, "CosineAnnealingLR here.*T_max")


def test_tied_weights_load_from_one_name_or_from_equal_copies(load):
    saved, job = Job(0).model, Job(1)
    state = {key: value.clone() for key, value in saved.state_dict().items()}
    load(state, {"model": job.model})
    assert_equal(saved, job.model)
    state["head.weight"] += 1
    assert_refused(load, state, Job(1), "with unequal values")
    del state["head.weight"]
    load(state, {"model": (model := TinyLM())})
    assert_equal(saved, model)
    model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    with pytest.raises(MismatchError, match=r"model/head\.weight"):
        load(state, {"model": model})


class Counting(nn.Linear):
    seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def test_a_modules_extra_state_and_hooks_are_honoured(load):
    def build():
        model = nn.Sequential(Counting(2, 3), nn.Conv2d(2, 4, 3))

        def rename(module, state, prefix, *_):
            state[f"{prefix}kernel"] = state.pop(f"{prefix}weight")

        model[1].register_state_dict_post_hook(rename)
        return model

    saved, resumed = build().to(memory_format=torch.channels_last), build()
    saved[0].seen = {"rows": torch.arange(3), 7: "days"}
    load(saved.state_dict(), {"model": resumed})
    assert resumed[0].seen[7] == "days"
    assert resumed[0].seen["rows"].tolist() == [0, 1, 2]
    assert torch.equal(saved[1].weight, resumed[1].weight)
    with pytest.raises(MismatchError, match="_extra_state"):
        load(saved.state_dict(), {"model": nn.Sequential(nn.Linear(2, 3), resumed[1])})


def test_a_pickled_object_is_refused_only_where_it_is_needed(load):
    saved, resumed = Job(0).train(0, 3), Job(1)
    state = {**saved.state(), "args": argparse.Namespace(lr=1)}
    assert load(state, resumed).metadata["args"] == "<not unpickled> argparse.Namespace"
    state["scheduler"]["gamma"] = argparse.Namespace()
    assert_refused(load, state, Job(1), "scheduler holds a argparse.Namespace")


def wrapped(job, form):
    if form == "bare":
        return job
    if form == "nested":
        return {"app": AppState(job.model, job.optimizer), "scheduler": job.scheduler}
    optimizers = Optimizers([job.model], [job.optimizer])
    return {**job, "model": Models([job.model]), "optimizer": optimizers}


@pytest.mark.parametrize("saved_as", ["bare", "nested", "flat"])
@pytest.mark.parametrize("loaded_as", ["bare", "nested", "flat"])
def test_stateful_wrappers_and_bare_objects_take_each_others_state(
    load, saved_as, loaded_as
):
    saved, resumed = Job(0).train(0, 3), Job(1)
    state = {name: obj.state_dict() for name, obj in wrapped(saved, saved_as).items()}
    if (saved_as, loaded_as) == ("bare", "flat"):
        assert_refused(load, state, resumed, "by position", wrapped(resumed, "flat"))
    else:
        load(state, wrapped(resumed, loaded_as))
        assert_goes_on_alike(saved, resumed)


def test_a_lenient_wrapper_hides_no_mismatch(load):
    job, state = Job(1), Job(0).model.state_dict()
    source = {"model": Models([job.model])}
    extra = {**state, "blocks.2.gate": torch.ones(1)}
    assert_refused(load, extra, job, "Only in the checkpoint:\n.*blocks.2.gate", source)
    del state["pos.weight"]
    assert_refused(load, state, job, "Not in the checkpoint:\n.*pos.weight", source)
    load(state, source, strict=False)
    assert torch.equal(job.model.embed.weight, state["embed.weight"])


def test_stages_in_a_list_share_one_state_dict(load):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))

    whole, optimizer = (model := build(0)), AdamW(model.parameters())
    whole(torch.ones(3)).sum().backward()
    optimizer.step()
    state = dict(zip(("model", "optim"), get_state_dict(whole, optimizer), strict=True))
    stages = [build(1)[:1], build(1)[1:]]
    optimizers = [AdamW(stage.parameters()) for stage in stages]
    load(state, {"model": stages, "optimizer": optimizers})
    for stage, own in zip(stages, optimizers, strict=True):
        for name, param in stage.named_parameters():
            old = whole.get_parameter(name)
            assert torch.equal(param, old)
            torch.testing.assert_close(
                own.state[param], optimizer.state[old], rtol=0, atol=0
            )
    with pytest.raises(MismatchError, match=r"Only in the checkpoint:\n.*0\.weight"):
        load(state, {"model": stages[1], "optimizer": optimizers[1]})


def test_it_is_opened_under_our_names(tmp_path):
    saved = Job(0, lambda model: AdamW(model.named_parameters())).train(0, 3)
    torch.save(saved.state(), tmp_path / "old.pt")
    checkpoint, weight = open_checkpoint(tmp_path / "old.pt"), saved.model.pos.weight
    assert torch.equal(checkpoint.read("model/pos.weight"), weight)
    moment = checkpoint.read("optimizer/model/pos.weight/exp_avg")
    assert torch.equal(moment, saved.optimizer.state[weight]["exp_avg"])


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def test_registered_objects_are_matched_by_their_order(tmp_path):
    def build(seed):
        forget_accelerate()
        accelerator, job = Accelerator(cpu=True), Job(seed)
        model, _ = accelerator.prepare(job.model, job.optimizer)
        average, counter = nn.Linear(2, 2), Counter()
        accelerator.register_for_checkpointing(job.scheduler, model, average, counter)
        return accelerator, job, average, counter

    accelerator, saved, average, counter = build(0)
    counter.count = 7
    saved.train(0, 3)
    accelerator.save_state(tmp_path / "old")
    accelerator, resumed, new_average, new_counter = build(1)
    notes = AsyncCheckpointer(accelerator, tmp_path).load(tmp_path / "old").notes
    forget_accelerate()
    assert not [note for note in notes if "object" in note or "was given" in note]
    assert new_counter.count == 7
    assert_equal(average, new_average)
    assert_goes_on_alike(saved, resumed)


def test_values_too_large_for_metadata_do_not_stop_the_load(load):
    model = TinyLM()
    state = {"model": model.state_dict(), "epoch": 2, "log": "x" * (5 << 20)}
    loaded = load(state, {"model": TinyLM()})
    assert loaded.metadata == {"epoch": 2}
    assert "log is too large" in loaded.notes[0]


def test_a_vast_key_is_not_repeated_in_every_name(load):
    weights = dict.fromkeys(map(str, range(5000)), torch.ones(1))
    with pytest.raises(DamagedCheckpointError, match="is over the limit"):
        load({"k" * (1 << 20): weights}, {"model": TinyLM()})
