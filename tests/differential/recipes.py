"""Draws a training job from a seed: its layers, optimizer, schedule and changes."""

import random
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn, optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler as schedules
from torch.optim.swa_utils import SWALR

from tests.differential import modules
from tests.differential.modules import LAYERS, ROOTS, WIDTH

STEPS = 8

OPTIMIZERS = {
    "AdamW": partial(optim.AdamW, lr=0.01),
    "amsgrad": partial(optim.Adam, lr=0.01, amsgrad=True),
    "foreach": partial(optim.AdamW, lr=0.01, foreach=True),
    "tensor rate": lambda groups: optim.AdamW(groups, lr=torch.tensor(0.01)),
    "SGD": partial(optim.SGD, lr=0.01, momentum=0.9),
    "RMSprop": partial(optim.RMSprop, lr=0.001, centered=True, momentum=0.5),
    "NAdam": optim.NAdam,
    "ASGD": optim.ASGD,
    "Rprop": optim.Rprop,
    "Adafactor": optim.Adafactor,
    "subclass": partial(modules.Remembers, lr=0.01, momentum=0.9),
    "counting hooks": modules.counts_in_its_hooks,
    "converting hooks": modules.packs_its_moments,
}


class Decay:
    """torch saves the attributes of a callable object."""

    def __init__(self):
        self.calls = 0

    def __call__(self, step):
        self.calls += 1
        return 0.97**self.calls


def warm_up(optimizer):
    return schedules.LinearLR(optimizer, 0.1, total_iters=3)


SCHEDULERS = {
    "none": None,
    "step": lambda o: schedules.StepLR(o, 2, 0.5),
    "milestones": lambda o: schedules.MultiStepLR(o, [2, 5]),
    "cosine": lambda o: schedules.CosineAnnealingLR(o, 5),
    "restarts": lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2),
    "lambda": lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step)),
    "callable": lambda o: schedules.LambdaLR(o, Decay()),
    "one cycle": lambda o: schedules.OneCycleLR(o, 0.02, 20, cycle_momentum=False),
    "cyclic": lambda o: schedules.CyclicLR(o, 0.001, 0.01, 2, cycle_momentum=False),
    "plateau": lambda o: schedules.ReduceLROnPlateau(o, patience=0, cooldown=1),
    "sequential": lambda o: schedules.SequentialLR(
        o, [warm_up(o), schedules.ExponentialLR(o, 0.9)], [3]
    ),
    "chained": lambda o: schedules.ChainedScheduler(
        [warm_up(o), schedules.ExponentialLR(o, 0.9)]
    ),
    "averaging": lambda o: SWALR(o, 0.005, 3),
}


def lower_a_rate(job):
    group = job.optimizer.param_groups[0]
    group["lr"] = group["lr"] * 0.5


def change_an_option(job):
    job.optimizer.param_groups[-1]["maximize"] = True


def forget_moments(job):
    job.optimizer.state.pop(job.head.weight, None)


def replace_a_weight(job):
    job.head.bias.data = job.head.bias.data * 0.5


def freeze(job):
    job.head.bias.requires_grad_(False)


def add_a_hook(job):
    job.head.register_state_dict_post_hook(lambda *_: None)


def add_an_option(job):
    job.optimizer.param_groups[0]["note"] = {"since": 2, "kinds": ("a", "b")}


CHANGES = {
    function.__name__: function
    for function in (
        *(lower_a_rate, change_an_option, forget_moments, replace_a_weight),
        *(freeze, add_a_hook, add_an_option),
    )
}


@dataclass(frozen=True)
class Recipe:
    strategy: str
    layers: tuple
    root: str
    optimizer: str
    groups: int
    scheduler: str
    changes: tuple  # each a step and a name
    held: bool  # by a plain object
    scaled: bool
    saved_at: int
    overlap: bool
    rolled_back: bool  # the job that loads has trained on past the save


# DDP and FSDP need every weight at its size, and every buffer at one size.
_UNFIT = {
    "plain": (),
    "ddp": ("lazy", "lazy norm", "observed", "late"),
    "fsdp2": (
        *("lazy", "lazy norm", "observed", "max_norm", "recurrent", "tied"),
        *("old spectral norm", "pruned", "used twice", "own form", "prefixed"),
    ),
}


def draw(seed, strategy="plain"):
    rng = random.Random(seed)

    def one_of(names):
        return rng.choice([name for name in names if name not in _UNFIT[strategy]])

    changes = [c for c in CHANGES if strategy == "plain" or "weight" not in c]
    if strategy == "ddp":
        changes.remove("freeze")
    return Recipe(
        strategy,
        layers=tuple(one_of(LAYERS) for _ in range(rng.randint(1, 4))),
        root=one_of(["plain", *ROOTS]),
        optimizer=one_of(OPTIMIZERS),
        groups=rng.randint(1, 2),
        scheduler=one_of(SCHEDULERS),
        changes=tuple(
            (rng.randrange(1, STEPS), rng.choice(changes))
            for _ in range(rng.randint(0, 2))
        ),
        held=rng.random() < 0.15,
        scaled=strategy == "plain" and rng.random() < 0.2,
        saved_at=rng.randrange(1, STEPS - 1),
        overlap=rng.random() < 0.3,
        rolled_back=rng.random() < 0.2,
    )


class Job:
    def __init__(self, recipe, seed):
        self.recipe = recipe
        torch.manual_seed(seed)
        self.head = nn.Linear(WIDTH, WIDTH)
        layers = [LAYERS[name]() for name in recipe.layers]
        model = self.model = ROOTS[recipe.root](*layers, self.head)
        if recipe.strategy == "ddp":
            self.model = nn.parallel.DistributedDataParallel(
                model, broadcast_buffers=False
            )
        elif recipe.strategy == "fsdp2":
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        groups = [{"params": weights[n :: recipe.groups]} for n in range(recipe.groups)]
        self.optimizer = OPTIMIZERS[recipe.optimizer](groups)
        make_scheduler = SCHEDULERS[recipe.scheduler]
        self.scheduler = make_scheduler and make_scheduler(self.optimizer)
        self.scaler = torch.amp.GradScaler(
            "cpu", growth_interval=2, enabled=recipe.scaled
        )
        # DDP hides a root's own state_dict, so a program would ask the root.
        owner = self.model if recipe.root == "plain" else model
        source = {
            "model": modules.Holder(owner) if recipe.held else owner,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "scaler": self.scaler,
        }
        self.source = {name: obj for name, obj in source.items() if obj is not None}
        torch.manual_seed(
            seed + 100 * (dist.get_rank() if dist.is_initialized() else 1)
        )

    def train(self, start, stop):
        """What each step saw. Its text is equal only where the bits are."""
        return [repr(self._step(number)) for number in range(start, stop)]

    def _step(self, number):
        loss = (self.model(torch.randn(4, WIDTH)) - 1).square().mean()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.scheduler:
            is_plateau = self.recipe.scheduler == "plateau"
            self.scheduler.step(*[float(number % 3)] * is_plateau)
        for step, name in self.recipe.changes:
            if step == number:
                CHANGES[name](self)
        rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        return loss.item(), rates, self.scaler.get_scale()
