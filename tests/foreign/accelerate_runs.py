"""Real accelerate jobs that save with its own tools, and their state."""

import random
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from unittest import mock

import numpy as np
import torch
from torch.distributed.fsdp import FullOptimStateDictConfig, FullStateDictConfig

from tests.support.gathers import full_optimizer_state, full_weights
from tests.support.strategies import build, train_step


@dataclass(frozen=True)
class Recipe:
    strategy: str
    precision: str = "no"
    is_full: bool = False  # FSDP's FULL_STATE_DICT

    def __str__(self):
        return f"{self.strategy}-{self.precision}{'-full' * self.is_full}"


class Run:
    def __init__(self, recipe, seed, **options):
        built = build(recipe.strategy, precision=recipe.precision, seed=seed, **options)
        self.accelerator, self.model, self.optimizer, self.scheduler, loader = built
        self._parts, self._batches = built[:4], list(islice(loader, 8))
        if recipe.is_full:
            plugin = self.accelerator.state.fsdp_plugin
            plugin.state_dict_config = plugin.optim_state_dict_config = None
            plugin.set_state_dict_type("FULL_STATE_DICT")

    def train(self, start, stop):
        """Return the losses, each with a draw from the other generators."""
        return [
            (train_step(*self._parts, batch), random.gauss(), np.random.randn())
            for batch in self._batches[start:stop]
        ]

    def save_state(self, folder, **options):
        with on_the_cpu():
            self.accelerator.save_state(folder, **options)
        self.accelerator.wait_for_everyone()

    def gather(self):
        return gather(*self._parts)


def gather(accelerator, model, optimizer, scheduler):
    """A job's state in a form that does not depend on its strategy."""
    found = full_weights(accelerator, model)
    found |= full_optimizer_state(accelerator, model, optimizer)
    scaler = getattr(getattr(model, "optimizer", None), "loss_scaler", None)
    if accelerator.scaler:
        found["loss scale"] = torch.tensor(accelerator.scaler.get_scale())
    elif scaler and scaler.dynamic:
        found["loss scale"] = torch.tensor(float(scaler.cur_scale))
    groups = optimizer.param_groups
    found["rates"] = torch.tensor([*{(g["lr"], *g["betas"]) for g in groups}])
    found["scheduler"] = torch.tensor(scheduler.state_dict()["last_epoch"])
    return found


def assert_same(found, wanted, label=""):
    """A loss scale counts only where both jobs have one."""
    assert (found.keys() ^ wanted.keys()) <= {"loss scale"}, label
    unequal = [
        name for name in found.keys() & wanted if not found[name].equal(wanted[name])
    ]
    assert not unequal, (label, sorted(unequal))


@contextmanager
def on_the_cpu():
    """FSDP1 frees a full state_dict's memory if it offloads it from the CPU."""
    never = property(lambda config: False, lambda config, value: None)
    with (
        mock.patch.object(FullStateDictConfig, "offload_to_cpu", never),
        mock.patch.object(FullOptimStateDictConfig, "offload_to_cpu", never),
        warnings.catch_warnings(action="ignore", category=FutureWarning),
    ):
        yield
