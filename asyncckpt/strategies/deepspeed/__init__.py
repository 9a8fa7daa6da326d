"""DeepSpeed ZeRO 0-3: the fp32 master is the weight, and the rest is derived."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import Tensor

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.strategies.base import Engine, Scope, Strategy, Wrapper
from asyncckpt.strategies.deepspeed import autotp, experts, pipeline, zero
from asyncckpt.strategies.deepspeed.engine import EngineCounters
from asyncckpt.strategies.deepspeed.parallel import drop_single_slot, local_param
from asyncckpt.strategies.deepspeed.support import Parallelism, parallelism_of
from asyncckpt.strategies.layout import Layout, Param, wrapper_missing
from asyncckpt.strategies.optimizers import ADAM, Family, type_name

_ADAM = ADAM._replace(integer_counters=True)
_LION = Family("Lion", ("exp_avg", "exp_avg_sq"), integer_counters=True)
_FAMILIES = {
    "deepspeed.DeepSpeedCPUAdam": _ADAM,
    "deepspeed.FusedAdam": _ADAM,
    "deepspeed.DeepSpeedCPULion": _LION,
    "deepspeed.FusedLion": _LION,
    "deepspeed.DeepSpeedCPUAdagrad": Family(
        "DeepSpeedAdagrad", ("exp_avg_sq",), integer_counters=True
    ),
}


class DeepSpeed(Strategy):
    wrapper = Wrapper(DeepSpeedEngine, "module", gathers=True)

    def enter(self, engine: Any, layout: Layout, scope: Scope) -> Scope:
        """Place the master weights. The scope's rule is for weights that have none."""
        if not isinstance(engine, DeepSpeedEngine):  # one of DeepSpeed's layers
            return scope
        layout.labels.add(f"ZeRO-{int(engine.zero_optimization_stage())}")
        parallelism = parallelism_of(engine, layout)
        replicated = layout.replicated_over(engine.seq_data_parallel_group)
        if id(engine) not in layout.memo:
            layout.memo[id(engine)] = True
            zero.place_masters(engine, layout)
            if any(parallelism):
                _place_parts(engine, parallelism, layout)
        return scope._replace(rule=replicated, in_engine=True)

    def place(self, tensor: Any, name: str, layout: Layout) -> Param | None:
        return zero.frozen_partition(tensor, layout)

    def is_placeholder(self, tensor: Tensor) -> bool:
        return "ds_tensor" in vars(tensor)

    def check_weight(self, tensor: Tensor, name: str, scope: Scope) -> None:
        has_master = vars(tensor).keys() & {"_hp_mapping", "_z3_optimizer"}
        if has_master and not scope.in_engine:
            raise wrapper_missing(name, "the DeepSpeed engine")

    def check_member(self, obj: Any) -> None:
        if type_name(obj).startswith("deepspeed.") and hasattr(obj, "loss_scale"):
            raise UnsupportedStateError(
                f"A {type(obj).__name__} can be saved only with its engine. Add the "
                "engine that deepspeed.initialize returned to the source."
            )

    def engine(self, module: Any) -> Engine:
        return EngineCounters(module)

    def family(self, optimizer: Any) -> Family | None:
        return _FAMILIES.get(type_name(optimizer))

    def is_scheduler(self, obj: Any) -> bool:
        return type(obj).__module__ == "deepspeed.runtime.lr_schedules"

    def overrides_options(self, scheduler: Any) -> bool:
        return hasattr(scheduler, "last_batch_iteration")

    def finish_load(self, obj: Any, state: Any = None) -> None:
        if type_name(obj) == "deepspeed.DeepSpeedCPUAdam":
            replay_adam_steps(obj)
        elif self.is_scheduler(obj) and "_last_lr" not in state:
            # Its schedulers do not save the rates that get_last_lr reports.
            obj._last_lr = [group["lr"] for group in obj.optimizer.param_groups]


STRATEGY = DeepSpeed()


def _place_parts(engine: Any, used: Parallelism, layout: Layout) -> None:
    """Place the weights of a model that is divided among its ranks."""
    for layer in used.moe_layers:
        experts.place_moe_layer(layer, engine, layout)
    for layer in used.autoep_layers:
        experts.place_autoep_layer(layer, engine, layout)
    if used.moe_layers or used.autoep_layers:
        layout.labels.add("EP")
    if not (used.pipeline or used.autotp_ranks):
        return
    named = engine.module.named_parameters()
    params = [local_param(tensor, name, engine, layout) for name, tensor in named]
    if used.pipeline:
        layout.labels.add("PP")
        pipeline.place_stage(engine, layout)
    else:
        layout.labels.add("TP")
        layout.twins = layout.local_ranks(used.autotp_ranks)
        for param in params:
            drop_single_slot(param, layout)
        autotp.place_shards(params, layout)


def replay_adam_steps(optimizer: Any) -> None:
    """Repeat DeepSpeedCPUAdam's steps so far, on one spare element.

    It keeps the powers of its betas in C++, by one multiplication a step. After a jump
    in the step it calls pow, which rounds differently.
    """
    steps = max(
        (state["step"] for state in optimizer.state.values() if state), default=0
    )
    betas = optimizer.param_groups[-1]["betas"]
    if max(betas) ** steps < 1e-9:  # too small to show in 1 - power
        return
    update, spare = (
        optimizer.ds_opt_adam.adam_update,
        torch.zeros(4, 1, device="cpu").unbind(),
    )
    for step in range(1, steps + 1):
        update(optimizer.opt_id, step, 0.0, *betas, 1.0, 0.0, True, *spare)
