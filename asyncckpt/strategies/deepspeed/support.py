"""Refuses, by name, the set-ups that are not known to resume exactly."""

from __future__ import annotations

from typing import Any

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format.rules import Rule
from asyncckpt.strategies.deepspeed.zero import is_wrapper, refusal


def check_supported(engine: Any, replicated: Rule | None) -> None:
    optimizer = engine.optimizer
    name = type(optimizer).__name__
    if type(engine).__name__ == "PipelineEngine":
        raise refusal("pipeline parallelism")
    if engine.has_moe_layers:
        raise refusal("mixture-of-experts layers")
    if getattr(engine, "zenflow", False):
        raise refusal("ZenFlow")
    if replicated is None:
        raise refusal("model parallelism (an mpu or AutoTP)")
    if hasattr(optimizer, "loss_scale") and not is_wrapper(optimizer):
        raise refusal(name)
    if getattr(optimizer, "swap_optimizer", False) or getattr(
        optimizer, "params_in_nvme_and_cpu", False
    ):
        raise refusal("offload to NVMe")
    if getattr(optimizer, "offloaded_states", None):
        raise UnsupportedStateError(
            "The engine's state is away after offload_states(). Call reload_states() "
            "before saving or loading."
        )
