"""Finds how an engine divides its model, and refuses what is not known to resume."""

from __future__ import annotations

from typing import Any, NamedTuple

import deepspeed
import torch.distributed as dist
from deepspeed.utils import groups

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.strategies.deepspeed.experts import is_autoep_layer, is_moe_layer
from asyncckpt.strategies.deepspeed.zero import is_wrapper, refusal
from asyncckpt.strategies.layout import Layout, ranks_of


class Parallelism(NamedTuple):
    """What an engine uses beside ZeRO. Each is empty or false if it is not in use."""

    pipeline: bool
    moe_layers: list[Any]
    autoep_layers: list[Any]
    autotp_ranks: list[int]  # those that share this rank's batch

    @property
    def names(self) -> list[str]:
        names = "pipeline parallelism", "MoE layers", "AutoEP", "AutoTP"
        return [name for name, used in zip(names, self, strict=True) if used]


# The only ones that are tested together.
_PAIRS = (["pipeline parallelism", "MoE layers"], ["AutoEP", "AutoTP"])


def parallelism_of(engine: Any, layout: Layout) -> Parallelism:
    """Raises if the engine cannot be saved."""
    _check_optimizer(engine)
    modules = list(engine.module.modules()) if engine.has_moe_layers else []
    peers = layout.local_ranks(ranks_of(engine.seq_data_parallel_group))
    # False for a checkpointer whose process_group is one data-parallel group.
    is_divided = len(peers) != len(layout.ranks)
    has_autotp = is_divided and engine.mpu is groups and engine.autotp_size() > 1
    found = Parallelism(
        engine.pipeline_parallelism,
        list(filter(is_moe_layer, modules)),
        list(filter(is_autoep_layer, modules)),
        ranks_of(groups.get_tensor_model_parallel_group()) if has_autotp else [],
    )
    if any(found):
        _check_parallelism(engine, found, layout)
    elif is_divided:
        raise refusal("model parallelism through an mpu")
    return found


def _check_parallelism(engine: Any, found: Parallelism, layout: Layout) -> None:
    what = " and ".join(found.names)
    if (deepspeed.__version_major__, deepspeed.__version_minor__) < (0, 20):
        raise UnsupportedStateError(
            f"asyncckpt can checkpoint DeepSpeed with {what} only from DeepSpeed 0.20 "
            f"on, and this is {deepspeed.__version__}. Upgrade it, or use the engine's "
            "own save_checkpoint."
        )
    if len(layout.ranks) != dist.get_world_size():
        raise UnsupportedStateError(
            f"DeepSpeed with {what} spreads the model over all ranks, but the "
            "checkpointer's process_group has only some. Leave that option out."
        )
    if len(found.names) > 1 and found.names not in _PAIRS:
        raise refusal(f"{what} together")
    if engine.sequence_parallel_size > 1:
        raise refusal(f"{what} beside sequence parallelism")
    if engine._config.zero_config.zero_hpz_partition_size > 1:
        raise refusal(f"{what} beside zero_hpz_partition_size")
    stages = engine.num_stages if found.pipeline else 1
    parts = stages * (len(found.autotp_ranks) or 1)
    if engine.dp_world_size * parts != len(layout.ranks):
        raise refusal(f"{what} beside an mpu, or a topology with a model axis")


def _check_optimizer(engine: Any) -> None:
    optimizer = engine.optimizer
    if getattr(engine, "zenflow", False):
        raise refusal("ZenFlow")
    if hasattr(optimizer, "loss_scale") and not is_wrapper(optimizer):
        raise refusal(type(optimizer).__name__)
    if getattr(optimizer, "swap_optimizer", False) or getattr(
        optimizer, "params_in_nvme_and_cpu", False
    ):
        raise refusal("offload to NVMe")
    if getattr(optimizer, "offloaded_states", None):
        raise UnsupportedStateError(
            "The engine's state is away after offload_states(). Call reload_states() "
            "before saving or loading."
        )
