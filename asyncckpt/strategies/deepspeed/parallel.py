"""Gives the weights of a model-parallel engine their place in the whole model.

ZeRO sees only a rank's local weight: its experts, or its tensor-parallel shard. So
`zero.py` places each weight within its data-parallel group, as if it were whole. This
module then moves that placement into the box that the local weight is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format.regions import Shape
from asyncckpt.format.rules import box_of
from asyncckpt.strategies.deepspeed.zero import frozen_partition, refusal, replica_rule
from asyncckpt.strategies.layout import Layout, Param, check_plain, whole_param


class Split(Struct, frozen=True):
    """A weight of ``shape``, of which each of ``ranks`` has a part along ``dim``."""

    shape: Shape
    dim: int
    widths: tuple[int, ...]  # of each rank's part
    ranks: Sequence[int]  # global ones, this rank among them
    blocks: int = 1  # above 1, a part is an even share of each of so many blocks

    @property
    def is_even(self) -> bool:
        return len(set(self.widths)) == 1

    @property
    def cuts(self) -> tuple[tuple[int, int], ...] | None:
        """The same as a rule's cuts, if those can express it."""
        cuts = ((self.dim, len(self.ranks)),)
        boxes = (box_of(self.shape, cuts, index) for index in range(len(self.ranks)))
        widths = tuple(size[self.dim] for _, size in boxes)
        return cuts if widths == self.widths else None


def local_param(tensor: Any, name: str, engine: Any, layout: Layout) -> Param:
    """Return a weight's placement, and make one if it has no master."""
    if (param := layout.params.get(id(tensor))) is None:
        if (param := frozen_partition(tensor, layout)) is None:
            check_plain(tensor, name)
            param = whole_param(tensor, replica_rule(engine, tensor, layout))
        layout.params[id(tensor)] = param
    return param


def drop_single_slot(param: Param, layout: Layout) -> None:
    """Take the place in a flat vector out of a rule that does not cut that vector.

    Ranks whose vectors differ then still state the same rule.
    """
    rule = param.rule
    if rule and len(layout.groups[rule.group]) == rule.replicas:
        param.rule = replace(rule, offset=0, chunk=0)


def move_into_box(param: Param, split: Split, layout: Layout, same_slots: bool) -> None:
    """Make ``param``, which is placed as a whole weight, this rank's part of one.

    ``same_slots`` says that ZeRO cuts each part at the same places. Where no one rule
    describes all ranks, each stores its own piece. That still loads from any layout.
    """
    rule, own = param.rule, layout.ranks[layout.rank]
    assert rule is not None
    index, dim = split.ranks.index(own), split.dim
    size = *split.shape[:dim], split.widths[index], *split.shape[dim + 1 :]
    if param.shape != size:
        raise UnsupportedStateError(
            f"This rank's part of a weight has the shape {list(param.shape)}, but "
            f"DeepSpeed describes it as {list(size)}. Do not resize a sharded weight, "
            "and save and load outside GatherReplacedLayerParams."
        )
    # The ranks form a grid, so the other data-parallel groups are shifts of this one.
    peers = [layout.ranks[rank] for rank in layout.groups[rule.group]]
    holders = [peer + rank - own for rank in split.ranks for peer in peers]
    if len(set(holders)) != len(holders):
        raise refusal("a weight that ZeRO partitions across its model-parallel ranks")
    offset = [0] * len(split.shape)
    offset[dim] = sum(split.widths[:index])
    packing = (dim, split.blocks, len(split.ranks)) if split.blocks > 1 else ()
    param.shape = split.shape
    param.region = replace(param.region, offset=tuple(offset), packing=packing)
    if (cuts := split.cuts) and (same_slots or not rule.chunk):
        slots = range(0, len(holders), rule.replicas)
        sharing = layout.sharing([holders[at : at + rule.replicas] for at in slots])
        assert sharing is not None
        param.rule = replace(rule, group=sharing.group, cuts=cuts, packing=packing)
    else:
        param.rule = None
