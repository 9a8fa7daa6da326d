"""What every strategy is reduced to: live memory with an address in a tensor."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.format.regions import Region, Shape
from asyncckpt.format.rules import Group, Rule

if TYPE_CHECKING:
    from torch import Tensor

# A "value" is a tensor in some state_dict, and a "shard" is a DTensor there.
Kind = Literal["weight", "moment", "shard", "buffer", "counter", "value"]
# If ranks each stored their own tensor of these kinds, it loads into another layout
# only if all copies are equal. For the other kinds, one rank's copy will do.
EXACT_KINDS = ("weight", "moment", "shard")
LAYER_KINDS = ("weight", "shard")  # By these a rank knows which stage it is.


class TensorInfo(Struct, frozen=True, omit_defaults=True, gc=False):
    """A logical tensor."""

    name: str
    dtype: str
    shape: Shape
    kind: Kind
    rule: Rule | None = None  # None: each rank stores a copy of its own
    aliases: tuple[str, ...] = ()
    used_as: str | None = None  # for a master weight, the dtype that the model runs in
    home: int = 0  # without a rule, the rank whose copy stands for all
    per_rank: bool = False  # other ranks stored another tensor under this name
    inner: bool = False  # it is one of the tensors that a subclass or a sparse one has

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * ITEMSIZE[self.dtype]


def with_group(tensor: TensorInfo, group: int) -> TensorInfo:
    """Return the tensor with its rule, if it has one, over group number ``group``."""
    if tensor.rule is None or tensor.rule.group == group:
        return tensor
    return replace(tensor, rule=replace(tensor.rule, group=group))


class Component(Struct, frozen=True, omit_defaults=True):
    """A model, an optimizer or another object, whose name begins its tensors' names."""

    kind: str
    type: str = ""
    export: dict[str, Any] = {}  # what `export` writes beside a model's weights
    pace: int = 1  # the steps that a scheduler takes for each update
    differs_by_rank: bool = False  # in weights or moments that ranks stored apart
    # Ranks held different tensors of it. The manifest lists those of all ranks, and
    # `per_rank` tells for each whether it stands for all.
    staged: bool = False
    # If ranks held unequal weights under one name, the first rank with each version.
    copies: list[int] = []


def component_of(name: str, components: Container[str]) -> str | None:
    """Return the component that a tensor's name begins with. There is at most one."""
    at = name.find("/")
    while at >= 0 and name[:at] not in components:
        at = name.find("/", at + 1)
    return name[:at] if at >= 0 else None


class Piece(Struct, frozen=True, gc=False):
    """The ``region`` of a tensor that lies in ``State.sources[source]``.

    A contiguous source holds it from element ``at`` on. Any other is the region's box.
    """

    tensor: TensorInfo
    region: Region
    source: int
    at: int = 0
    frozen: bool = False  # likely to be the same at the next save
    fenced: bool = False  # changed by nothing but an optimizer's step
    # Its optimizer state exists only on ranks that hold some of it.
    scattered: bool = False
    announces: bool = False  # scattered, and this rank reports it to rank 0
    # a weight stored as a "buffer", as each rank's copy differs
    is_weight: bool = False
    private: bool = False  # its name has a meaning only on this rank


@dataclass
class State:
    """One rank's state at a ``save`` call. Only the sources are still live."""

    strategy: str = ""
    tensor_parallel: int = 1
    groups: list[Group] = field(default_factory=list)
    components: dict[str, Component] = field(default_factory=dict)
    values: dict[str, bytes] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    sources: list[Tensor] = field(default_factory=list)
    # With overlap: the tensors whose version counters show a change before the fence.
    watched: list[tuple[str, Tensor]] = field(default_factory=list)
    # The weights of which every rank of their group should hold the same copy.
    replicas: list[tuple[str, Tensor]] = field(default_factory=list)
    duplicates: list[str] = field(default_factory=list)  # what another stage stores
    has_parts: bool = False  # whether a component is a list or container of several


class ReadItem(Struct, frozen=True):
    """Memory that a load fills with a ``region`` of a stored tensor.

    ``data`` and ``at`` are laid out as for a piece. A tensor without a rule comes from
    its ``home``. What is not ``live`` may be filled before the ranks have voted.
    """

    tensor: TensorInfo
    region: Region
    data: Any
    at: int = 0
    live: bool = True
