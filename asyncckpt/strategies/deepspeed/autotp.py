"""AutoTP's shards, as its layers describe them for universal checkpoints."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from asyncckpt.strategies.deepspeed.parallel import Split, move_into_box
from asyncckpt.strategies.layout import Layout, Param, ranks_of

_DESCRIPTION = "ds_autotp_universal_checkpoint_meta"
# By exact class: some subclasses cut a weight otherwise, but inherit its description.
_DESCRIBED = frozenset(
    (
        "GateUpPack_LinearLayer",
        "HiddenParallelEmbedding",
        "LinearAllreduce",
        "LinearAllreduceWithReplicatedInput",
        "LinearLayer",
        "SubParamLinearAllreduce",
        "SubParamLinearLayer",
        "VocabParallelEmbedding",
        "VocabParallelLinear",
        "fused_LinearLayer",
    )
)


def place_shards(params: Iterable[Param], layout: Layout) -> None:
    """Place the shards among ``params``.

    Any other weight, and a shard with no `Split`, stays a weight of its data-parallel
    group. AutoTP never makes the groups' copies equal, so the save compares them.
    """
    shards = [param for param in params if hasattr(param.live, "gather_params")]
    splits = [_split_of(param.live) for param in shards]
    # An uneven shard shifts all that ZeRO-1 or ZeRO-2 keep in one vector with it.
    uneven = {id(param.data) for param in shards if not _is_even(param.live)}
    for param, split in zip(shards, splits, strict=True):
        if split:
            is_alone = hasattr(param.live, "ds_tensor")  # ZeRO-3 cuts each weight apart
            same_slots = split.is_even if is_alone else id(param.data) not in uneven
            move_into_box(param, split, layout, same_slots)


def _widths(tensor: Any) -> list[list[int]]:
    """For each block that the weight packs, each rank's share. Empty if unknown."""
    layer, meta = tensor.gather_params.__self__, getattr(tensor, _DESCRIPTION, None)
    if not meta or type(layer).__name__ not in _DESCRIBED or meta["replicated"]:
        return []
    if meta["sub_param_shard_widths"]:
        return list(meta["sub_param_shard_widths"])
    return [meta["partition_sizes"]] if meta["partition_sizes"] else []


def _is_even(tensor: Any) -> bool:
    return len(set(map(sum, zip(*_widths(tensor), strict=True)))) == 1


def _split_of(tensor: Any) -> Split | None:
    """None unless the shard is a box, or an even share of several equal blocks."""
    if not (blocks := _widths(tensor)):
        return None
    meta = getattr(tensor, _DESCRIPTION)
    is_viewed = meta["logical_shape"] != meta["original_shape"]
    if is_viewed or (len(blocks) > 1 and len({n for b in blocks for n in b}) > 1):
        return None
    return Split(
        meta["original_shape"],
        meta["partition_dim"],
        tuple(width * len(blocks) for width in blocks[0]),
        ranks_of(tensor.gather_params.__self__.mp_group),
        len(blocks),
    )
