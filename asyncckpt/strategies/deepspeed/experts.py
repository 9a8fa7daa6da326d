"""The experts of DeepSpeed's MoE layers and of AutoEP."""

from __future__ import annotations

from typing import Any

from deepspeed.moe.sharded_moe import MOELayer

from asyncckpt.strategies.deepspeed.parallel import Split, local_param, move_into_box
from asyncckpt.strategies.deepspeed.zero import refusal
from asyncckpt.strategies.layout import Layout, Param, ranks_of


def is_moe_layer(module: Any) -> bool:
    return isinstance(module, MOELayer)


def is_autoep_layer(module: Any) -> bool:
    return hasattr(type(module), "_is_autoep_layer")


def place_moe_layer(layer: Any, engine: Any, layout: Layout) -> None:
    """Each expert is a module, which every rank numbers from 0."""
    experts = layer.experts.deepspeed_experts
    first = ranks_of(layer.ep_group).index(layout.ranks[layout.rank]) * len(experts)
    layout.renamed[id(experts)] = {str(n): str(first + n) for n in range(len(experts))}
    _local_experts(layer, engine, layout)


def place_autoep_layer(layer: Any, engine: Any, layout: Layout) -> None:
    """Each weight stacks a rank's experts, which are a run of all, on dimension 0."""
    try:
        layer._live_expert_placement()
    except NotImplementedError:
        raise refusal("AutoEP experts that are placed by hand") from None
    ranks = ranks_of(layer.ep_group)
    widths = (layer.num_local_experts,) * len(ranks)
    for param in _local_experts(layer, engine, layout):
        split = Split((layer.num_experts, *param.shape[1:]), 0, widths, ranks)
        move_into_box(param, split, layout, same_slots=True)


def _local_experts(layer: Any, engine: Any, layout: Layout) -> list[Param]:
    """Place the experts among the ranks that hold the same ones."""
    group = engine.expert_data_parallel_group[layer.ep_group_name]
    peers = sorted(layout.local_ranks(ranks_of(group)))
    params = []
    for name, tensor in layer.experts.named_parameters():
        param = local_param(tensor, name, engine, layout)
        # DeepSpeed then averages its gradient over ranks that hold other experts.
        if param.rule is None or sorted(layout.groups[param.rule.group]) != peers:
            raise refusal(
                f"an expert's weight ({name}) that it treats as a dense one, because "
                "it was added later or is in a parameter group without moe=True"
            )
        params.append(param)
    return params
