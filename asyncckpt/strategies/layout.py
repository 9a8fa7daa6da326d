"""What a strategy tells the rest: where each weight lies, and who shares it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from msgspec import Struct
from torch import Tensor

from asyncckpt.errors import UnsupportedStateError, format_truncated
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.limits import MAX_DIMS
from asyncckpt.format.regions import Region, Shape, whole
from asyncckpt.format.rules import Group, Rule
from asyncckpt.strategies.subclasses import PLAIN_CLASSES

DTYPE_NAMES = {getattr(torch, n): n for n in ITEMSIZE if hasattr(torch, n)}


class Param(Struct, eq=False):
    """A weight or buffer, and the ``region`` of it that this rank holds in ``data``.

    ``data`` is the master copy if there is one. If it is contiguous the region begins
    at element ``at``; otherwise it is the region's box.
    """

    shape: Shape
    region: Region
    rule: Rule | None  # None where no strategy proves what other ranks hold
    data: Tensor
    live: Tensor  # what the program sees
    at: int = 0
    used_as: str | None = None
    name: str = ""
    aliases: tuple[str, ...] = ()
    frozen: bool = False
    volatile: bool = False  # a forward pass changes it
    scattered: bool = False  # a rank that holds none of it has no optimizer state
    announces: bool = False  # scattered, and this is the one rank that reports it
    viewed: bool = False  # `live` is a view of `data` with its own version counter
    stored_as: Param | None = None  # another parameter over the very same memory
    duplicate: bool = False  # another stage stores it and its optimizer state
    # For a subclass or a sparse tensor, the plain ones that are stored in its place.
    leaves: dict[str, Param] | None = None
    inner: bool = False  # it is such a one

    def also_called(self, name: str) -> None:
        if not self.name:
            self.name = name
        elif name != self.name and name not in self.aliases:
            self.aliases += (name,)


class OptimizerParam(Struct, eq=False):
    """A tensor that an optimizer updates: one weight, or a flat run of several."""

    members: list[tuple[Param, int]]  # each with where its region begins in here
    like: Tensor | None  # the pattern for its moments; None for one flat region


class Sharing(Struct, frozen=True):
    group: int
    replicas: int
    position: int  # this rank's


@dataclass
class Layout:
    """Where each of a rank's tensors lies. The strategies fill it in for each call."""

    rank: int
    ranks: Sequence[int]  # the global rank of each rank that takes part
    labels: set[str] = field(default_factory=set)
    groups: list[Group] = field(default_factory=list)
    twins: Sequence[int] = ()  # tensor-parallel ranks, which must draw the same numbers
    models: list[Any] = field(default_factory=list)  # those looked at so far
    params: dict[int, Param] = field(default_factory=dict)  # by id of the live tensor
    holders: dict[int, OptimizerParam] = field(
        default_factory=dict
    )  # the flat ones, by id
    # Weights that a wrapper keeps away from their module: by its id, then by name.
    displaced: dict[int, dict[str, Param]] = field(default_factory=dict)
    # By a module's id, the global names of the children and tensors that it renumbers.
    renamed: dict[int, dict[str, str]] = field(default_factory=dict)
    before_load: list[Callable[[], object]] = field(default_factory=list)
    after_load: list[Callable[[], object]] = field(default_factory=list)
    lazy: list[str] = field(default_factory=list)  # tensors that have no shape yet
    inexact: list[str] = field(default_factory=list)  # why a resume may drift
    other_tensors: list[Tensor] = field(default_factory=list)  # live, and in no model
    memo: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.groups[:1] = [tuple(range(len(self.ranks)))]
        self._local = {rank: index for index, rank in enumerate(self.ranks)}
        self.everywhere = _everywhere(len(self.ranks))
        self.unproven = self.everywhere if len(self.ranks) == 1 else None

    def local_ranks(self, ranks: Sequence[int]) -> list[int]:
        return [self._local[rank] for rank in ranks if rank in self._local]

    def replicated_over(self, process_group: Any) -> Rule:
        """The rule for a tensor that is the same all over ``process_group``."""
        members = sorted(self.local_ranks(ranks_of(process_group)))
        return Rule(self._number(tuple(members)), replicas=len(members))

    def is_replicated(self, rule: Rule | None) -> bool:
        """Whether several ranks each hold the whole of a tensor with this rule."""
        return rule is not None and rule.replicas == len(self.groups[rule.group]) > 1

    def spans_all(self, rule: Rule | None) -> bool:
        """Whether the rule is over all ranks, and not a stage or an expert group."""
        return rule is not None and len(self.groups[rule.group]) == len(self.ranks)

    def sharing(self, slots: Sequence[Sequence[int]]) -> Sharing | None:
        """How a tensor is shared, given the global ranks that hold each of its slots.

        None if the slots have unequal numbers of ranks that take part.
        """
        held = [self.local_ranks(slot) for slot in slots]
        if not all(held):
            absent = [s[0] for s, local in zip(slots, held, strict=True) if not local]
            raise UnsupportedStateError(
                f"The model is sharded over ranks {format_truncated(absent)}, which "
                "are outside the checkpointer's process_group. Pass a group that has "
                "them all."
            )
        group = tuple(rank for slot in held for rank in slot)
        if len(set(map(len, held))) > 1:
            return None
        return Sharing(self._number(group), len(held[0]), group.index(self.rank))

    def _number(self, group: Group) -> int:
        if group not in self.groups:
            self.groups.append(group)
        return self.groups.index(group)

    def sharded_over(self, process_group: Any) -> tuple[Sharing | None, int]:
        """For one slot on each rank of a group: the sharing, and this rank's slot."""
        key = "sharded over", id(process_group)
        if key not in self.memo:
            ranks = ranks_of(process_group)
            sharing = self.sharing([[rank] for rank in ranks])
            self.memo[key] = sharing, ranks.index(self.ranks[self.rank])
        found: tuple[Sharing | None, int] = self.memo[key]
        return found


@cache
def _everywhere(ranks: int) -> Rule:
    """Return one object for all saves, since that is the quickest to compare."""
    return Rule(replicas=ranks)


def ranks_of(process_group: Any) -> list[int]:
    return dist.get_process_group_ranks(process_group or dist.group.WORLD)


def whole_param(tensor: Tensor, rule: Rule | None) -> Param:
    region = whole(tuple(tensor.shape))
    return Param(region.size, region, rule, tensor, tensor)


def flat_param(
    live: Tensor,
    shape: Shape,
    data: Tensor,
    *,
    offset: int,
    chunk: int,
    slot: int,
    sharing: Sharing | None,
    base: int = 0,
    order: Shape = (),
) -> Param:
    """A weight at ``offset`` in a vector that is cut into slots of ``chunk`` elements.

    This rank's ``slot`` lies in ``data``, from element ``base`` on.
    """
    box = whole(shape)
    first = slot * chunk - offset
    start, stop = min(max(first, 0), box.stop), min(max(first + chunk, 0), box.stop)
    rule = None
    if sharing:
        rule = Rule(sharing.group, (), offset, max(chunk, 1), sharing.replicas, order)
    at = base + start - first if start < stop else 0
    return Param(
        shape, Region(box.offset, shape, start, stop, order), rule, data, live, at
    )


def wrapper_missing(name: str, wrapper: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{name} belongs to a wrapper that holds its real weights. Give the "
        f"checkpointer {wrapper}, not the module inside it."
    )


def lazy_error(name: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"{name} is not initialised yet. Run one forward pass first."
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether it is of torch's own classes, and passes `check_plain`. This is quick."""
    return (
        type(tensor) in PLAIN_CLASSES
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and tensor.dtype in DTYPE_NAMES
        and tensor.ndim <= MAX_DIMS
    )


def check_plain(tensor: Tensor, name: str) -> None:
    """Refuse a tensor whose value is not simply the elements in its memory."""
    if (cls := type(tensor)) not in PLAIN_CLASSES:
        if torch.nn.parameter.is_lazy(tensor):
            raise lazy_error(name)
        if cls.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise UnsupportedStateError(
                f"{name} is a {cls.__name__}, a tensor subclass that asyncckpt cannot "
                "take apart here. Give it a __tensor_flatten__, or leave its owner "
                "out by giving a mapping as the source."
            )
    if tensor.is_meta:
        raise UnsupportedStateError(
            f"{name} is on the meta device, so it has no values. Materialise it first; "
            "weights that a device_map offloads are not supported."
        )
    if (
        tensor.layout is not torch.strided
        or tensor.is_nested
        or tensor.dtype not in DTYPE_NAMES
    ):
        raise UnsupportedStateError(
            f"{name} is nested or quantized ({tensor.layout}, {tensor.dtype}), "
            "which asyncckpt cannot store. Keep it as plain dense tensors."
        )
    if tensor.ndim > MAX_DIMS:
        raise UnsupportedStateError(
            f"{name} has {tensor.ndim} dimensions, over the limit of {MAX_DIMS}. Keep "
            "it in fewer, and use a view of it."
        )


class DTensorLayout(Struct, frozen=True):
    """What it takes to build a DTensor again on the same mesh."""

    mesh: str
    placements: list[tuple[str, int, int]]
    shape: Shape
    stride: Shape
    local_shape: Shape


def rescale_micro_steps(micro_steps: int, saved: int, live: int) -> int:
    """Keep the count on an update boundary when the accumulation has changed."""
    return micro_steps if saved == live else micro_steps // max(saved, 1) * live
