"""Real DeepSpeed engines that save by their own means, and jobs that go on."""

import argparse
import os
import sysconfig
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate.utils import DummyScheduler
from deepspeed.checkpoint import ds_to_universal
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
)

from asyncckpt import open_checkpoint
from tests.layouts.deepspeed_jobs import _forget_earlier_engines, _fused_state
from tests.resume.harness import Job, digests
from tests.support import strategies
from tests.support.tiny import CONTEXT, VOCAB, WIDTH, TinyLM
from tests.support.versions import is_older

SAVED_AT, TAG = 3, "global_step3"
GLOBAL_BATCH = 6
_CPU = {"device": "cpu"}
_ZERO = {
    "robin": {"round_robin_gradients": True},
    "aligned": {} if is_older("deepspeed", "0.20") else {"parameter_alignment": True},
    "elastic": {"elastic_checkpoint": True},
    "offload": {"offload_optimizer": _CPU},
    "cpuadam": {"offload_optimizer": _CPU},
    "params": {"offload_optimizer": _CPU, "offload_param": _CPU},
    "hpz": {"zero_hpz_partition_size": 2},
    "onegroup": {"sub_group_size": 10**9},
}
_SCALE = {"initial_scale_power": 18, "hysteresis": 1, "loss_scale_window": 2}
_WARMUP = {"warmup_max_lr": 0.01, "warmup_num_steps": 9}
_CONFIG = {
    "fp16": {"fp16": {"enabled": True, **_SCALE}},  # It overflows, and later grows.
    "static": {"fp16": {"enabled": True, "loss_scale": 64}},
    "acc": {"data_types": {"grad_accum_dtype": "fp32"}},  # selects BF16_Optimizer
    "warmup": {"scheduler": {"type": "WarmupLR", "params": _WARMUP}},
}


class Tally(nn.Module):
    """Has extra state, and a buffer that is not saved."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("scratch", torch.zeros(2), persistent=False)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Model(TinyLM):
    def __init__(self, flags):
        super().__init__(dropout=0.0)
        if "extra" in flags:
            self.tally = Tally()
        if "empty" in flags:
            self.unused = nn.ParameterList([torch.empty(0, WIDTH)])
        if "wrapped" in flags:
            self.blocks[0].up = checkpoint_wrapper(self.blocks[0].up)
        for name, param in self.named_parameters():
            if "frozen" in flags and name.endswith(
                ("pos.weight", "0.gate", "1.up.bias")
            ):
                param.requires_grad_(False)
        if "frozentie" in flags:
            self.embed.weight.requires_grad_(False)

    def forward(self, tokens):
        if hasattr(self, "tally"):
            self.tally.calls += 1
        return super().forward(tokens)


def _optimizer(flags, rate, model):
    groups = strategies.adamw(model).param_groups
    groups = [{key: g[key] for key in ("params", "weight_decay")} for g in groups]
    if "shuffled" in flags:
        for group in groups:
            group["params"].reverse()
    if "onegroup" in flags:
        groups = [param for param in model.parameters() if param.requires_grad]
    if "cpuadam" in flags:
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")  # for ninja
        return DeepSpeedCPUAdam(groups, lr=rate)
    if "sgd" in flags:
        return torch.optim.SGD(groups, lr=rate, momentum=0.9)
    if "adafactor" in flags:
        from transformers import Adafactor

        return Adafactor(groups, lr=rate, relative_step=False)
    return torch.optim.AdamW(groups, lr=rate)


def _scheduler(flags, optimizer):
    if "warmup" in flags:
        return DummyScheduler(optimizer)
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=1.0)


class Run(Job):
    """Built from words, such as ``"zero2 bf16 frozen"``. The first is the strategy."""

    def __init__(self, words, seed=0):
        strategy, *self.flags = words.split()
        flags = self.flags
        _forget_earlier_engines()
        rate = 1e-5 if "slow" in flags else 1e-2
        if seed and "elastic" not in flags:
            rate = 0.5  # which the saved one must replace
        config = {k: v for flag in flags for k, v in _CONFIG.get(flag, {}).items()}
        # DeepSpeed chooses its fused fp16 wrapper by this class, which needs compiling.
        fused = mock.patch("deepspeed.runtime.engine.FusedAdam", torch.optim.AdamW)
        precision = "fp16" if "fp16" in config else "bf16" if "bf16" in flags else "no"
        with fused if "fused" in flags else nullcontext():
            super().__init__(
                strategy,
                seed=seed,
                precision=precision,
                accumulation=2 if "twice" in flags else 1,
                zero={k: v for flag in flags for k, v in _ZERO.get(flag, {}).items()},
                deepspeed_config=config,
                zero_init="init" in flags,
                make_model=partial(Model, flags),
                make_optimizer=partial(_optimizer, flags, rate),
                make_scheduler=partial(_scheduler, flags),
            )

    def updates(self, first, count):
        """Return the mean losses. The samples do not depend on the number of ranks."""
        losses = []
        each = self.accelerator.gradient_accumulation_steps
        for step in range(first * each, (first + count) * each):
            seed = torch.Generator().manual_seed(step)
            batch = torch.randint(VOCAB, (GLOBAL_BATCH, CONTEXT + 1), generator=seed)
            own = batch.chunk(dist.get_world_size())[dist.get_rank()]
            loss = torch.tensor(float(self.step(own)[1]), dtype=torch.float64)
            dist.all_reduce(loss)
            losses.append(loss.item() / dist.get_world_size())
        return losses

    def gathered(self):
        """Masters, moments and counts, as ``weight`` and ``weight/key``."""
        if "fused" in self.flags:
            weights = dict(self.model.module.named_parameters())
            found = weights | dict(_fused_state(self.model))
            return {name: each.detach().float().clone() for name, each in found.items()}
        # DeepSpeed leaves an empty weight out of its optimizer, as if it were frozen.
        empty = getattr(self.model, "module", self.model)._modules.get("unused")
        empty = nn.Module() if empty is None else empty.requires_grad_(False)
        parts = self.accelerator, self.model, self.optimizer
        found = strategies.full_weights(self.accelerator, self.model)
        found |= strategies.full_optimizer_state(*parts)
        empty.requires_grad_(True)
        return found

    def ending(self):
        """All that an exact resume must end with."""
        engine, module = self.model, self.model.module
        counts = "global_steps", "global_samples", "skipped_steps"
        return {
            "counts": [getattr(engine, name) for name in counts],
            "loss scale": getattr(engine.optimizer, "cur_scale", None),
            "buffers": digests({"tokens_seen": module.tokens_seen}),
            "state": digests(self.gathered()),
            "rates": [group["lr"] for group in self.optimizer.param_groups],
            "calls": hasattr(module, "tally") and module.tally.calls,
        }

    def save(self, folder, **options):
        self.model.save_checkpoint(
            str(folder),
            client_state={"epoch": 7},
            exclude_frozen_parameters="excluded" in self.flags,
            **options,
        )

    def load(self, path, **options):
        with self.checkpointer(path.with_name("unused")) as checkpointer:
            return checkpointer.load(path, **options)


def convert(source, target):
    options = argparse.Namespace(
        input_folder=str(source),
        output_folder=str(target),
        num_extract_workers=1,
        num_merge_workers=1,
        keep_temp_folder=False,
        strict=False,
        inject_missing_state=False,
    )
    with mock.patch("builtins.print"):
        ds_to_universal.main(options)


def edit(folder, pattern, change):
    for path in folder.glob(pattern):
        saved = torch.load(path, weights_only=False)
        change(saved)
        torch.save(saved, path)


def read_all(path, **options):
    """What we read, named as ``Run.gathered`` names it."""
    checkpoint, found = open_checkpoint(path, **options), {}
    for name in checkpoint.names():
        if name.startswith(("model/", "optimizer/model/")):
            key = name.removeprefix("optimizer/").removeprefix("model/")
            found[key] = checkpoint.read(name)
    return found


def assert_holds(found, expected):
    assert expected
    for name, tensor in expected.items():
        assert torch.equal(found[name].float(), tensor), name


def cases(default, long):
    return [*default, *(pytest.param(each, marks=pytest.mark.long) for each in long)]
