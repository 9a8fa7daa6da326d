"""A component's Python values, with the tensors among them taken out as pieces."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from msgspec import UNSET, Struct, UnsetType
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from asyncckpt import strategies
from asyncckpt.errors import printable
from asyncckpt.format import values
from asyncckpt.format.pieces import Kind
from asyncckpt.format.rules import Rule
from asyncckpt.state import adapters
from asyncckpt.state.extras import Extras, Keys, view_of
from asyncckpt.state.held import Held
from asyncckpt.state.job import Job
from asyncckpt.state.models import ModelView
from asyncckpt.strategies.layout import DTensorLayout, Param, check_plain, whole_param


class PackedTensor(Struct, omit_defaults=True):
    """A tensor among the values."""

    name: str
    on_device: bool = False
    device_index: int | None = None  # where that is not the rank's own device
    order: tuple[int, ...] = ()  # of its dimensions in memory, unless row-major
    requires_grad: bool = False
    is_parameter: bool = False
    spread: DTensorLayout | None = None  # for a DTensor
    local: bool = False  # only its local tensor was stored


class Packed(Struct):
    value: Any
    tensors: list[PackedTensor] = []
    details: Any = UNSET  # what gives the value its meaning; 0.1.0 stored none
    # For a list of objects, the first has the others here, and each has its class.
    parts: list[Packed] | UnsetType = UNSET
    type: str | UnsetType = UNSET
    optimizer: int | UnsetType = UNSET  # the part whose rates a scheduler sets


class Packer:
    """Encodes one object's values, and lists the tensors that they hold.

    ``taken`` has the names that earlier parts of the component gave to theirs.
    """

    def __init__(
        self,
        name: str,
        job: Job,
        taken: set[str],
        held: Held | None = None,
        per_rank_names: Container[str] = (),
    ) -> None:
        self._name, self._job, self._held = name, job, held
        self._taken, self._per_rank_names = taken, per_rank_names
        self.found: list[tuple[Param, Kind]] = []
        self._described: list[PackedTensor] = []
        self._numbers: dict[object, tuple[int, Tensor]] = {}
        self._names: set[str] = set()
        self._weight_names: dict[int, str] = {}  # by id of the held parameter

    def node(self, value: object, under: str = "", kind: Kind = "value") -> Any:
        name = f"{self._name}/{under}" if under else self._name
        return values.encode(
            value, name, lambda t, path: self._take(t, name, path, kind)
        )

    def finish(self, value: Any, details: Any = UNSET) -> Packed:
        return Packed(value, self._described, details)

    def _take(
        self, tensor: Tensor, stem: str, path: tuple[object, ...], kind: Kind
    ) -> int:
        weight = self._held.weight_of(tensor) if self._held else None
        # A state_dict lists a tied weight twice, as two tensors over the same memory.
        identity = id(tensor) if weight is None else view_of(tensor)
        if known := self._numbers.get(identity):
            if weight is not None:
                self.found[known[0]][0].also_called(
                    tensor_name(stem, path, self._names)
                )
            return known[0]
        owner = self._held.owner_of(tensor) if self._held and weight is None else weight
        # An unknown optimizer may mean anything by its placements, so store only the
        # local tensor.
        is_local = kind == "moment" or not isinstance(tensor, DTensor)
        if not is_local:
            kind = "shard"
        elif owner is not None:
            kind = "moment" if weight is None else "weight"
        # Parts may repeat a weight or moment, which must then be equal, but no value.
        name = tensor_name(stem, path, self._taken if kind == "value" else self._names)
        self._names.add(name)
        self._taken.add(name)
        described = self._describe(tensor, name)
        if isinstance(tensor, DTensor):
            described.spread = strategies.dtensor_strategy().describe(tensor, name)
            described.local = is_local
        if is_local:
            check_plain(strategies.local_of(tensor), name)
            param = whole_param(strategies.local_of(tensor), None)
            if owner is not None and tensor.shape == owner.shape:
                param.rule = self._replica_rule(owner, None if weight is None else name)
        else:
            param = strategies.dtensor_strategy().place(tensor, name, self._job.layout)
        param.name = name
        self.found.append((param, kind))
        # Hold the tensor, or a later temporary one could get the same id.
        self._numbers[identity] = len(self._described), tensor
        self._described.append(described)
        return len(self._described) - 1

    def _replica_rule(self, owner: Tensor, name: str | None) -> Rule | None:
        """Return the rule of a held weight, called ``name``, or else of its moment.

        A moment has one only if its weight came before it, since it is the weights'
        samples that show whether replicas have drifted apart.
        """
        assert self._held
        if name:
            self._weight_names[id(owner)] = name
        name = self._weight_names.get(id(owner))
        replica = self._held.replica_of(owner)
        return (
            replica.rule
            if replica and name and name not in self._per_rank_names
            else None
        )

    def _describe(self, tensor: Tensor, name: str) -> PackedTensor:
        local = strategies.local_of(tensor)
        described = PackedTensor(name, not local.is_cpu)
        if described.on_device and local.device != self._job.device:
            described.device_index = local.device.index
        # A fused optimizer assumes that a moment has the memory order of its weight.
        if local.layout is torch.strided and not (
            local.is_nested or local.is_contiguous()
        ):
            described.order = local.dim_order()
        described.requires_grad = tensor.requires_grad
        described.is_parameter = isinstance(tensor, nn.Parameter)
        return described


def tensor_name(stem: str, path: tuple[object, ...], taken: set[str]) -> str:
    """A readable name for the tensor at ``path``, which is then added to ``taken``."""
    name = base = printable("/".join((stem, *map(str, path or ("value",)))))
    count = 1
    while name in taken:
        count += 1
        name = f"{base}#{count}"
    taken.add(name)
    return name


class AdapterSettings(Struct):
    values: dict[str, str]
    layers: list[str]


class ModelDetails(Struct, omit_defaults=True):
    """What gives a model's stored tensors their meaning, by module prefix."""

    # Either list tells which weights train. The shorter one is stored.
    frozen: list[str] = []
    trained: list[str] | None = None
    keys: Any = {}  # each module's `Keys`, encoded
    versions: dict[str, int] = {}  # each `_version` other than 1
    adapters: Any = {}  # each adapter layer's state, encoded
    settings: list[AdapterSettings] = []


def details_of(
    view: ModelView, weights: Sequence[Param], extras: Extras, packer: Packer
) -> ModelDetails:
    """``weights`` are those of all the model's parts on this rank."""
    details = ModelDetails(frozen=[p.name for p in weights if p.frozen])
    if 2 * len(details.frozen) > len(weights):
        details.frozen = []
        details.trained = [p.name for p in weights if not p.frozen]
    if not (view.custom_modules or view.adapters):
        return details
    details.keys = packer.node(
        {name: _fields(keys) for name, keys in extras.keys.items()}, "keys"
    )
    details.versions = {
        custom.name: custom.module._version
        for custom in view.custom_modules
        if custom.module._version != 1
    }
    states = {name: adapters.state_of(layer) for name, layer in view.adapters.items()}
    details.adapters = packer.node({k: v for k, v in states.items() if v}, "adapters")
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for name, layer in view.adapters.items():
        alike.setdefault(tuple(adapters.settings_of(layer).items()), []).append(name)
    details.settings = [
        AdapterSettings(dict(values), layers)
        for values, layers in alike.items()
        if values
    ]
    return details


def _fields(keys: Keys) -> dict[str, Any]:
    found = {field: getattr(keys, field) for field in keys.__struct_fields__}
    return {field: value for field, value in found.items() if value}
