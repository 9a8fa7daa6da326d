"""Schedulers, models and stopping points that other checkpointers get wrong."""

from functools import partial

import pytest
import torch
from accelerate import DataLoaderConfiguration, DistributedDataParallelKwargs
from accelerate.utils import DummyOptim, DummyScheduler
from torch import nn

from asyncckpt import open_checkpoint
from tests.resume.harness import Job, first_run, job_of, launches, second_run
from tests.support.strategies import WIDTH, TinyLM, adamw

UNUSED = {
    "kwargs_handlers": [DistributedDataParallelKwargs(find_unused_parameters=True)]
}
FROM_CONFIG = {
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_min_lr": 0, "warmup_max_lr": 0.01, "warmup_num_steps": 20},
    },
}


class WithSpare(TinyLM):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(3, 2)  # never used


class Strided(TinyLM):
    """Views of one flat buffer, and a channels-last and a transposed weight."""

    def __init__(self):
        super().__init__()
        flat = torch.rand(2 * WIDTH)
        self.scale, self.shift = nn.Parameter(flat[:WIDTH]), nn.Parameter(flat[WIDTH:])
        self.conv = nn.Conv2d(3, 5, 2).to(memory_format=torch.channels_last)
        self.turned = nn.Parameter(torch.rand(WIDTH, 5).t())

    def forward(self, tokens):
        image = tokens[0, :4].float().view(1, 1, 2, 2).expand(1, 3, 2, 2) / 50
        extra = self.conv(image).flatten() @ self.turned * self.scale + self.shift
        return super().forward(tokens) + extra.square().mean()


class Crumbs(nn.Module):
    def __init__(self, shape=()):
        super().__init__()
        self.scalar = nn.Parameter(torch.rand(shape))
        self.six = nn.Parameter(torch.rand(6))

    def forward(self, tokens):
        return (tokens[:, :6] * self.six * self.scalar).square().mean()


class Fp32Moments(torch.optim.Optimizer):
    """torch's load_state_dict would round its state to the weights' type."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            mean = self.state[param].setdefault("mean", torch.zeros(param.shape))
            assert mean.dtype == torch.float32
            mean.lerp_(param.grad.float(), 0.1)
            param.sub_(mean * self.param_groups[0]["lr"])


class Tally:
    def __init__(self):
        self.seen = {"sum": torch.zeros(()), "shapes": []}

    def state_dict(self):
        return self.seen

    def load_state_dict(self, state):
        self.seen = state


class WithExtras(Job):
    """A weight that no model owns, a registered object, and things pickle refuses."""

    def __init__(self, strategy, **options):
        super().__init__(strategy, **options)
        self.outside, self.tally = nn.Parameter(torch.rand(3)), Tally()
        self.accelerator.register_for_checkpointing(self.tally)
        self.model.unpicklable = lambda: (n for n in range(3))
        if strategy.startswith("zero"):  # its optimizer takes no such weight
            self.outside.data.zero_()
        else:
            self.optimizer.add_param_group({"params": [self.outside]})

    def step(self, batch):
        self.outside.grad = batch[0, :3].float()
        self.tally.seen["sum"] += batch.sum()
        self.tally.seen["shapes"].append(tuple(batch.shape))
        return *super().step(batch), self.outside.tolist(), repr(self.tally.seen)


class Overflowing(Job):
    """The last step before the save overflows."""

    def __init__(self, strategy, seed):
        config = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 2}}
        super().__init__(strategy, seed=seed, precision="fp16", deepspeed_config=config)
        self._left = 3 if seed == 0 else -1

    def step(self, batch):
        self._left -= 1
        if self._left:
            return super().step(batch)
        with self.model.register_forward_hook(lambda m, args, loss: loss * 1e30):
            seen = super().step(batch)
        assert self.optimizer.step_was_skipped
        return seen


def warmed_up_ddp(seed):
    """The documented way round DDP's first, differently ordered, sum."""
    job = Job("ddp", seed=seed)
    if seed:
        job.accelerator.backward(job.model(torch.stack(job.loader.dataset[:2])))
        job.optimizer.zero_grad()
    return job


def warm_up(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 40)


def from_config(strategy):
    return job_of(
        strategy,
        deepspeed_config=FROM_CONFIG,
        make_optimizer=lambda model: DummyOptim(model.parameters(), lr=0.01),
        make_scheduler=DummyScheduler,
    )


def shuffled(**config):
    """An epoch of four steps."""
    return job_of(
        "fsdp2", samples=16, dataloader_config=DataLoaderConfiguration(**config)
    )


ZEROS = ("zero1", "zero2", "zero3")
MIXED = ("ddp", "fsdp1", "zero2")
STRIDED = ("ddp", "fsdp1")  # DeepSpeed and FSDP2 take only contiguous weights
JOBS = {
    **{f"{s}-lambda-lr": job_of(s, make_scheduler=warm_up) for s in ZEROS},
    **{f"{s}-from-config": from_config(s) for s in ZEROS},
    "ddp-unused-weight": job_of("ddp", make_model=WithSpare, **UNUSED),
    "fsdp2-unused-weight": job_of("fsdp2", make_model=WithSpare),
    "bf16-with-fp32-moments": job_of(
        "ddp", make_model=lambda: TinyLM().bfloat16(), make_optimizer=Fp32Moments
    ),
    **{f"{s}-overflow": partial(Overflowing, s) for s in ("ddp", "zero2", "zero3")},
    **{f"{s}-strided": job_of(s, make_model=Strided) for s in STRIDED},
    "zero3-frozen": job_of("zero3", freeze=True, precision="bf16"),
    **{f"{s}-extras": partial(WithExtras, s) for s in MIXED},
    **{f"{s}-accumulating": job_of(s, accumulation=3) for s in ("ddp", "zero2")},
    "second-epoch": shuffled(),
    "end-of-epoch": shuffled(use_seedable_sampler=True, data_seed=3),
    "stateful-loader": shuffled(use_stateful_dataloader=True),
    "before-any-step": job_of("zero2", make_optimizer=adamw),
    "zero3-crumbs-on-4": job_of("zero3", make_model=Crumbs),
    "fsdp1-crumbs-on-4": job_of("fsdp1", make_model=partial(Crumbs, (1,))),
    "fsdp2-crumbs-on-4": job_of("fsdp2", make_model=partial(Crumbs, (1,))),
    "ddp-warmed-up-on-4": warmed_up_ddp,
}  # fmt: skip
SAVED_AT = {
    "second-epoch": 6,
    "end-of-epoch": 8,
    "stateful-loader": 6,
    "before-any-step": 0,
}


def first(name, root):
    return first_run(JOBS[name], root / name, SAVED_AT.get(name, 3))[1], root / name


def second(name, root):
    job, outcome = second_run(JOBS[name], root / name, SAVED_AT.get(name, 3))
    return outcome, len(job.optimizer.state)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    def ranks_of(name):
        return 4 if name.endswith("on-4") else 2

    return launches(request, tmp_path_factory, ranks_of, first, second)


def saved_by(runs, case):
    return open_checkpoint(runs(case)[0][0][1])


@pytest.mark.parametrize("case", JOBS)
def test_a_resumed_run_equals_the_one_that_went_on(runs, case):
    went_on, resumed = runs(case)
    assert [outcome for outcome, _ in resumed] == [outcome for outcome, _ in went_on]


@pytest.mark.parametrize("case", ["ddp-unused-weight", "fsdp2-unused-weight"])
def test_a_weight_that_never_had_a_gradient_gets_no_state(runs, case):
    spare = [name for name in saved_by(runs, case).names() if "spare" in name]
    assert spare == ["model/spare.weight", "model/spare.bias"]
    assert runs(case)[1][0][1] == len(list(TinyLM().parameters()))


@pytest.mark.parametrize("case", ["ddp-extras", "fsdp1-extras"])
def test_a_weight_outside_any_model_is_named_by_group_and_position(runs, case):
    names = saved_by(runs, case).names()
    assert {"optimizer/group_2/param_0", "optimizer/group_2/param_0/exp_avg"} < {*names}


@pytest.mark.parametrize("case", [f"{s}-strided" for s in STRIDED])
def test_tied_shared_and_replicated_memory_is_stored_once(runs, case):
    once = 3 * sum(param.nbytes for param in Strided().parameters())
    per_rank = 9000  # random state and counts
    assert once < saved_by(runs, case).nbytes < once + 2 * per_rank
