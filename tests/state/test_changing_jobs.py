"""What one save keeps for the next never hides a change to the job."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn

from asyncckpt.data import Positions
from asyncckpt.save.plan import Planner
from asyncckpt.staging.buffers import pool
from asyncckpt.state.capture import capture, expected_state
from asyncckpt.state.job import Job
from asyncckpt.state.sources import Source
from tests.support.staging import files_of, staged

OPTIMIZERS = (
    torch.optim.AdamW,
    torch.optim.NAdam,
    lambda params: torch.optim.Adam(params, amsgrad=True),
    lambda params: torch.optim.SGD(params, momentum=0.9),
)


class Changing:
    """A job, and the ways in which a program may change it between two saves."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        torch.manual_seed(seed)
        self.model = nn.ModuleDict({f"l{n}": nn.Linear(4, 4) for n in range(3)})
        self.objects = {"model": self.model}
        self.replace_optimizer()
        self.step()

    @property
    def optimizer(self):
        return self.objects["optimizer"]

    def change(self):
        names = [n for n in vars(Changing) if n.startswith(("add", "re", "set", "st"))]
        getattr(self, self.random.choice(names))()

    def a_name(self):
        return f"n{self.random.randrange(6)}"

    def a_layer(self):
        return self.random.choice([*self.model.values()])

    def a_weight(self):
        return self.random.choice([*self.model.parameters()])

    def a_state(self):
        return self.random.choice([*filter(None, self.optimizer.state.values()), {}])

    def altered(self, tensor):
        tensor = tensor.detach()
        return self.random.choice(
            (
                tensor.clone(),
                tensor.double(),
                tensor.bfloat16(),
                tensor.reshape(-1).clone(),
                tensor.reshape(-1, 1).clone(),
                tensor.t().contiguous().t(),
                torch.stack([tensor, tensor], -1)[..., 0],
                torch.cat([tensor.reshape(-1)] * 2),
            )
        )

    def step(self):
        """Give some weights the state that a first step would."""
        groups = self.optimizer.param_groups
        for param in (param for group in groups for param in group["params"]):
            is_new = not self.optimizer.state.get(param) and self.random.random() < 0.8
            param.grad = torch.ones_like(param) if is_new else None
        self.optimizer.step()
        self.optimizer.zero_grad()

    def replace_optimizer(self):
        build = self.random.choice(OPTIMIZERS)
        self.objects["optimizer"] = build(self.model.parameters())

    def add_layer(self):
        layer = self.model[self.a_name()] = nn.Linear(4, 4)
        if self.random.random() < 0.5:
            self.optimizer.add_param_group({"params": layer.parameters()})

    def remove_layer(self):
        if len(self.model) > 1:
            del self.model[self.random.choice([*self.model])]

    def rename_layer(self):
        layer = self.model.pop(self.random.choice([*self.model]))
        self.model[self.a_name()] = layer

    def add_buffer(self):
        persistent = self.random.random() < 0.7
        self.a_layer().register_buffer(self.a_name(), torch.ones(3), persistent)

    def add_hook(self):
        self.a_layer().register_state_dict_post_hook(
            lambda _, state, prefix, __: state.update({f"{prefix}x": torch.ones(2)})
        )

    def replace_weight(self):
        self.a_layer().weight = nn.Parameter(torch.ones(4, 4))

    def set_tie(self):
        self.a_layer().weight = self.a_layer().weight

    def set_data(self):
        weight = self.a_weight()
        weight.data = self.altered(weight)

    def set_requires_grad(self):
        self.a_weight().requires_grad_(self.random.random() < 0.5)

    def reorder_group(self):
        self.random.shuffle(self.random.choice(self.optimizer.param_groups)["params"])

    def remove_state(self):
        self.optimizer.state.pop(self.a_weight(), None)

    def remove_entry(self):
        if state := self.a_state():
            del state[self.random.choice([*state])]

    def reorder_entries(self):
        if state := self.a_state():
            key = next(iter(state))
            state[key] = state.pop(key)

    def replace_entry(self):
        if state := self.a_state():
            key = self.random.choice([*state])
            is_altered = torch.is_tensor(state[key]) and self.random.random() < 0.7
            other = self.random.choice((None, 3))
            state[key] = self.altered(state[key]) if is_altered else other

    def add_entry(self):
        self.a_state()[self.random.choice(("step", "other"))] = torch.tensor(1.0)


def observe(source, planner, overlap):
    state = capture(Job(source, Positions(), 0, [0]), overlap=overlap)
    # A count that is an integer, or what a hook adds, is a new tensor each time.
    memory = [t.tolist() if t.numel() < 3 else t.data_ptr() for t in state.sources]
    watched = [(name, id(tensor)) for name, tensor in state.watched]
    stager = staged(state, planner=planner)
    files = files_of(stager)
    stager.release()
    return state.pieces, memory, watched, stager.plan.copies, files


def plan_ahead(source, planner, overlap):
    if state := expected_state(Job(source, Positions(), 0, [0]), overlap=overlap):
        buffer = pool.acquire(1 << 20)
        planner.ahead(state, 0)(buffer)
        pool.give_back(buffer)


@pytest.mark.parametrize("seed", range(30))
def test_a_later_save_sees_the_job_as_a_first_one_would(seed):
    job = Changing(seed)
    source, planner = Source(job.objects), Planner()
    for _ in range(25):
        overlap = job.random.random() < 0.8
        if job.random.random() < 0.3:
            plan_ahead(source, planner, overlap)
        job.change()
        later = observe(source, planner, overlap)
        assert later == observe(Source(job.objects), Planner(), overlap)


def test_nothing_that_is_kept_holds_a_tensor():
    job = Changing(0)
    source, planner = Source(job.objects), Planner()
    plan_ahead(source, planner, overlap=True)
    observe(source, planner, overlap=True)
    states = job.optimizer.state.values()
    tensors = [*job.model.parameters(), *(t for s in states for t in s.values())]
    references = [*map(weakref.ref, tensors)]
    job.objects.clear()
    del job, states, tensors
    gc.collect()
    assert not any(reference() is not None for reference in references)
