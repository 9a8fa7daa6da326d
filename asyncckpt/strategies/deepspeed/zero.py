"""Where each of DeepSpeed's optimizer wrappers keeps the master weights."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format.regions import whole
from asyncckpt.strategies.layout import (
    DTYPE_NAMES,
    Layout,
    OptimizerParam,
    Param,
    flat_param,
)


def is_wrapper(optimizer: object) -> bool:
    return type(optimizer).__name__ in PLACERS


def refusal(what: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"asyncckpt cannot checkpoint DeepSpeed with {what}. Use the engine's own "
        "save_checkpoint for this set-up."
    )


def _stage_0(optimizer: Any, layout: Layout) -> None:
    for lows, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
        for low, master in zip(lows, masters, strict=True):
            _add_master(master, [_replica(low, master, 0, layout)], layout)
            layout.after_load.append(partial(low.data.copy_, master.data))


def _stage_0_fused(optimizer: Any, layout: Layout) -> None:
    for lows, flat, master in zip(
        optimizer.fp16_groups,
        optimizer.fp16_groups_flat,
        optimizer.fp32_groups_flat,
        strict=True,
    ):
        params = [_replica(low, master, _offset(low, flat), layout) for low in lows]
        _add_master(master, params, layout)
        layout.after_load.append(partial(flat.data.copy_, master.data))


def _partitioned(
    lows: str, flats: str, masters: str, optimizer: Any, layout: Layout
) -> None:
    """Stages 1 and 2: each group is one vector, with a slot for each rank."""
    for index, master in enumerate(getattr(optimizer, masters)):
        sharing, slot = layout.sharded_over(optimizer.real_dp_process_group[index])
        flat = getattr(optimizer, flats)[index]
        if master.numel() * len(layout.ranks) != flat.numel():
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


def _stage_3(optimizer: Any, layout: Layout) -> None:
    layout.before_load.append(optimizer._partition_all_parameters)
    for sub, master in enumerate(optimizer.fp32_partitioned_groups_flat):
        params, base = [], 0
        for low in optimizer.fp16_groups[sub]:
            params.append(partition_of(low, master, base, layout))
            base += low.ds_tensor.ds_numel
        if base != master.numel():
            raise refusal("master weights that are not in memory")
        _add_master(master, params, layout)
        layout.after_load.append(
            partial(optimizer._reassign_or_swap_out_partitioned_parameters, sub)
        )
    layout.after_load.append(optimizer.checkpoint_event_epilogue)  # a collective


def _stage_3_alone(offload: Any, layout: Layout) -> None:
    layout.before_load.append(offload.partition_all_parameters)


PLACERS: dict[str, Callable[[Any, Layout], None]] = {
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


def _replica(low: Tensor, master: Tensor, at: int, layout: Layout) -> Param:
    shape = tuple(low.shape)
    return Param(shape, whole(shape), layout.everywhere, master, low, at)


def partition_of(param: Any, data: Tensor, base: int, layout: Layout) -> Param:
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
