"""Where each of DeepSpeed's optimizer wrappers keeps the master weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format.regions import whole
from asyncckpt.format.rules import Rule
from asyncckpt.strategies.layout import (
    DTYPE_NAMES,
    Layout,
    OptimizerParam,
    Param,
    flat_param,
    ranks_of,
)


def is_wrapper(optimizer: object) -> bool:
    return type(optimizer).__name__ in _PLACERS


def place_masters(engine: Any, layout: Layout) -> None:
    """Place each weight that has a master among the ranks that train the same one."""
    optimizer = engine.optimizer
    if is_wrapper(optimizer) and id(optimizer) not in layout.memo:
        layout.memo[id(optimizer)] = True
        _PLACERS[type(optimizer).__name__](engine, layout)


def replica_rule(engine: Any, tensor: Any, layout: Layout) -> Rule:
    """The rule for a weight that ZeRO does not partition."""
    group = engine.seq_data_parallel_group
    if engine.has_moe_layers and not getattr(tensor, "allreduce", True):
        group = engine.expert_data_parallel_group[tensor.group_name]
    key = "replicas in", id(group)
    if key not in layout.memo:
        layout.memo[key] = layout.replicated_over(group)
    rule: Rule = layout.memo[key]
    return rule


def frozen_partition(tensor: Any, layout: Layout) -> Param | None:
    """Place a ZeRO-3 weight without a master: it is frozen, or nothing trains."""
    if (part := vars(tensor).get("ds_tensor")) is None:
        return None
    if part.numel() != part.ds_numel or hasattr(part, "ds_quant_scale"):
        raise refusal("weights that are quantized or swapped to NVMe")
    layout.before_load.append(partial(_drop_copies, tensor))
    return _partition_of(tensor, part, 0, layout)


def refusal(what: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"asyncckpt cannot checkpoint DeepSpeed with {what}. Use the engine's own "
        "save_checkpoint for this set-up."
    )


def _drop_copies(param: Any) -> None:
    """Drop the gathered copies of a frozen weight, which a load outdates."""
    if param.ds_status.name == "AVAILABLE":
        param.partition(has_been_updated=False)
    param.ds_secondary_tensor = None


def _stage_0(engine: Any, layout: Layout) -> None:
    optimizer = engine.optimizer
    for lows, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
        for low, master in zip(lows, masters, strict=True):
            _add_master(master, [_replica(engine, low, master, 0, layout)], layout)
            layout.after_load.append(partial(low.data.copy_, master.data))


def _stage_0_fused(engine: Any, layout: Layout) -> None:
    optimizer = engine.optimizer
    for lows, flat, master in zip(
        optimizer.fp16_groups,
        optimizer.fp16_groups_flat,
        optimizer.fp32_groups_flat,
        strict=True,
    ):
        params = [
            _replica(engine, low, master, _offset(low, flat), layout) for low in lows
        ]
        _add_master(master, params, layout)
        layout.after_load.append(partial(flat.data.copy_, master.data))


def _partitioned(
    lows: str, flats: str, masters: str, engine: Any, layout: Layout
) -> None:
    """Stages 1 and 2: each group is one vector, with a slot for each rank."""
    optimizer = engine.optimizer
    for index, master in enumerate(getattr(optimizer, masters)):
        group = optimizer.real_dp_process_group[index]
        sharing, slot = layout.sharded_over(group)
        flat = getattr(optimizer, flats)[index]
        if master.numel() * len(ranks_of(group)) != flat.numel():
            raise refusal("partitions of unequal size")
        params = [
            # DeepSpeed's own slice mappings are wrong under round_robin_gradients.
            flat_param(
                low,
                tuple(low.shape),
                master,
                offset=_offset(low, flat),
                chunk=master.numel(),
                slot=slot,
                sharing=sharing,
            )
            for low in getattr(optimizer, lows)[index]
        ]
        _add_master(master, params, layout)
    layout.after_load.append(optimizer.update_lp_params)  # a collective


def _stage_3(engine: Any, layout: Layout) -> None:
    optimizer = engine.optimizer
    layout.before_load.append(optimizer._partition_all_parameters)
    for sub, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        params, base = [], 0
        for low in optimizer.fp16_groups[sub]:
            params.append(_partition_of(low, master, base, layout))
            base += low.ds_tensor.ds_numel
        if base != master.numel():
            raise refusal("master weights that are not in memory")
        _add_master(master, params, layout)
        layout.after_load.append(
            partial(optimizer._reassign_or_swap_out_partitioned_parameters, sub)
        )
    layout.after_load.append(optimizer.checkpoint_event_epilogue)  # a collective


def _stage_3_alone(engine: Any, layout: Layout) -> None:
    layout.before_load.append(engine.optimizer.partition_all_parameters)


_PLACERS: dict[str, Callable[[Any, Layout], None]] = {
    "FP16_UnfusedOptimizer": _stage_0,
    "FP16_Optimizer": _stage_0_fused,
    "DeepSpeedZeroOptimizer": partial(
        _partitioned,
        "bit16_groups",
        "bit16_groups_flat",
        "single_partition_of_fp32_groups",
    ),
    "BF16_Optimizer": partial(
        _partitioned, "bf16_groups", "bf16_groups_flat", "fp32_groups_flat_partition"
    ),
    "DeepSpeedZeroOptimizer_Stage3": _stage_3,
    "DeepSpeedZeRoOffload": _stage_3_alone,
}


def _replica(
    engine: Any, low: Tensor, master: Tensor, at: int, layout: Layout
) -> Param:
    shape = tuple(low.shape)
    rule = replica_rule(engine, low, layout)
    return Param(shape, whole(shape), rule, master, low, at)


def _partition_of(param: Any, data: Tensor, base: int, layout: Layout) -> Param:
    sharing, slot = layout.sharded_over(param.ds_process_group)
    shape, chunk = tuple(param.ds_shape), param.ds_tensor.ds_numel
    return flat_param(
        param, shape, data, offset=0, chunk=chunk, slot=slot, sharing=sharing, base=base
    )


def _add_master(master: Tensor, params: list[Param], layout: Layout) -> None:
    for param in params:
        if param.live.dtype != master.dtype:
            param.used_as = DTYPE_NAMES[param.live.dtype]
        layout.params[id(param.live)] = param
    layout.holders[id(master)] = OptimizerParam([(p, p.at) for p in params], master)


def _offset(param: Tensor, flat: Tensor) -> int:
    offset = (param.data_ptr() - flat.data_ptr()) // flat.element_size()
    if param.numel() and not (
        0 <= offset <= flat.numel() - param.numel() and param.is_contiguous()
    ):
        raise UnsupportedStateError(
            f"A weight of shape {tuple(param.shape)} no longer lies in DeepSpeed's "
            "buffer, so the optimizer does not update it. Do not move or cast the "
            "model, or assign to .data, after prepare."
        )
    return offset if param.numel() else 0
