"""A component's Python values, with the tensors among them taken out as pieces."""

from __future__ import annotations

from collections.abc import Container, Sequence
from contextlib import suppress
from typing import Any

import torch
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from asyncckpt import strategies
from asyncckpt.errors import UnsupportedStateError, printable
from asyncckpt.format import values
from asyncckpt.format.pieces import Kind
from asyncckpt.format.regions import Shape
from asyncckpt.format.rules import Rule
from asyncckpt.state import adapters
from asyncckpt.state.extras import Extras, Keys, view_of
from asyncckpt.state.held import Held
from asyncckpt.state.job import Job
from asyncckpt.state.launch import plain
from asyncckpt.state.models import ModelView, form_of
from asyncckpt.strategies import subclasses
from asyncckpt.strategies.layout import (
    DTYPE_NAMES,
    DTensorLayout,
    Param,
    check_plain,
    whole_param,
)


class Composite(Struct, omit_defaults=True):
    """A subclass or a sparse tensor. Only its parts are stored."""

    kind: str  # its class or layout
    form: str
    shape: Shape
    dtype: str
    parts: dict[str, PackedTensor]
    stride: Shape = ()
    settings: Any = UNSET  # encoded, if they can be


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
    composite: Composite | None = None

    def stored_names(self) -> list[str]:
        if self.composite is None:
            return [self.name]
        return [
            n for part in self.composite.parts.values() for n in part.stored_names()
        ]


class Packed(Struct):
    value: Any
    tensors: list[PackedTensor] = []
    details: Any = UNSET  # what gives the value its meaning; 0.1.0 stored none
    # For a list of objects, the first has the others here, and each has its class.
    parts: list[Packed] | UnsetType = UNSET
    type: str | UnsetType = UNSET
    weights: str | UnsetType = UNSET  # a digest of their names, for a part of a model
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
        self._params: dict[int, list[tuple[str, Param]]] = {}  # by number, with paths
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
                alias = tensor_name(stem, path, self._names)
                for inner, param in self._params[known[0]]:
                    param.also_called(alias + inner)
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
        shard, first = strategies.shard_of(tensor), len(self.found)
        if isinstance(tensor, DTensor):
            described.spread = strategies.dtensor_strategy().describe(
                tensor, name, self._job.layout
            )
        # A module copies what it is given into its weight. Other code may keep the very
        # tensor, so that must get its wrapper back.
        is_copied = weight is not None or not is_local
        if subclasses.is_composite(subclasses.unwrapped(shard) if is_copied else shard):
            described.local = described.spread is not None
            described.composite = self._take_apart(shard, name, kind)
        elif is_local:
            described.local = described.spread is not None
            check_plain(strategies.local_of(tensor), name)
            param = whole_param(strategies.local_of(tensor), None)
            is_alike = weight is not None or (
                self._held and self._held.is_elementwise(tensor)
            )
            if owner is not None and is_alike and tensor.shape == owner.shape:
                param.rule = self._replica_rule(owner, None if weight is None else name)
            self._add(param, name, kind)
        else:
            param = strategies.dtensor_strategy().place(tensor, name, self._job.layout)
            self._add(param, name, kind)
        self._params[len(self._described)] = [
            (param.name.removeprefix(name), param) for param, _ in self.found[first:]
        ]
        # Hold the tensor, or a later temporary one could get the same id.
        self._numbers[identity] = len(self._described), tensor
        self._described.append(described)
        return len(self._described) - 1

    def _add(self, param: Param, name: str, kind: Kind) -> None:
        param.name = name
        self.found.append((param, kind))

    def _take_apart(self, tensor: Tensor, name: str, kind: Kind) -> Composite:
        parts = {}
        for key, part in subclasses.parts_of(tensor).items():
            described = parts[key] = self._describe(part, f"{name}/{key}")
            if subclasses.is_composite(part):
                described.composite = self._take_apart(part, described.name, kind)
            else:
                check_plain(part, described.name)
                self._add(
                    replace(whole_param(part, None), inner=True), described.name, kind
                )
        if not parts or tensor.dtype not in DTYPE_NAMES:
            check_plain(tensor, name)  # which says why
        composite = Composite(
            subclasses.kind_of(tensor),
            subclasses.form_of(tensor),
            tuple(tensor.shape),
            DTYPE_NAMES[tensor.dtype],
            parts,
        )
        if subclasses.is_subclass(tensor):
            composite.stride = tensor.stride()
            with suppress(UnsupportedStateError):  # Then a live tensor must have them.
                composite.settings = values.encode(subclasses.settings_of(tensor), name)
        return composite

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
            subclasses.is_subclass(local) or local.is_nested or local.is_contiguous()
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
    versions: dict[str, Any] = {}  # each `_version` other than 1
    adapters: Any = {}  # each adapter layer's state, encoded
    settings: list[AdapterSettings] = []
    forms: dict[str, list[str]] = {}  # of subclasses and sparse tensors, with the names


def details_of(
    view: ModelView, weights: Sequence[Param], extras: Extras, packer: Packer
) -> ModelDetails:
    """``weights`` are those of all the model's parts on this rank."""
    details = ModelDetails(frozen=[p.name for p in weights if p.frozen])
    if 2 * len(details.frozen) > len(weights):
        details.frozen = []
        details.trained = [p.name for p in weights if not p.frozen]
    for param in view.composites:
        details.forms.setdefault(form_of(param), []).extend(
            (param.name, *param.aliases)
        )
    if not (view.custom_modules or view.adapters):
        return details
    details.keys = packer.node(
        {name: _fields(keys) for name, keys in extras.keys.items()}, "keys"
    )
    details.versions = {
        custom.name: plain(custom.module._version)  # Phi-3's is text.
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
