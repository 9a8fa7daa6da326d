"""A component's Python values, with the tensors among them taken out as pieces."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

import msgspec
import torch
from msgspec import UNSET, Struct
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from asyncckpt.errors import printable
from asyncckpt.format import values
from asyncckpt.format.pieces import Kind
from asyncckpt.state import dtensor
from asyncckpt.state.job import Job
from asyncckpt.state.params import Param, check_plain, whole_param


class Described(Struct, omit_defaults=True):
    """A tensor among the values."""

    name: str
    on_device: bool = False
    device_index: int | None = None  # where that is not the rank's own device
    order: tuple[int, ...] = ()  # of its dimensions in memory, unless row-major
    requires_grad: bool = False
    is_parameter: bool = False
    spread: dtensor.Spread | None = None  # for a DTensor
    local: bool = False  # only its local tensor was stored


class Packed(Struct):
    value: Any
    tensors: list[Described] = []
    details: Any = UNSET  # what gives the value its meaning; 0.1.0 stored none


class Packer:
    """Encodes one component's values. ``add`` is given each tensor that they hold."""

    def __init__(
        self,
        name: str,
        job: Job,
        add: Callable[[Param, Kind], None],
        weights: Container[Tensor] = (),
    ) -> None:
        self._name, self._job, self._add = name, job, add
        self._weights = weights
        self._described: list[Described] = []
        self._numbers: dict[int, tuple[int, Tensor]] = {}
        self._names: set[str] = set()

    def node(self, value: object, under: str = "", kind: Kind = "value") -> Any:
        name = f"{self._name}/{under}" if under else self._name
        return values.encode(
            value, name, lambda t, path: self._take(t, name, path, kind)
        )

    def finish(self, value: Any, details: Any = UNSET) -> bytes:
        return msgspec.json.encode(Packed(value, self._described, details))

    def _take(
        self, tensor: Tensor, stem: str, path: tuple[object, ...], kind: Kind
    ) -> int:
        if id(tensor) in self._numbers:
            return self._numbers[id(tensor)][0]
        name = tensor_name(stem, path, self._names)
        described = self._describe(tensor, name)
        if isinstance(tensor, DTensor):
            described.spread = dtensor.describe(tensor, name)
            # What an unknown optimizer means by its placements is not ours to guess.
            described.local = kind == "moment"
        if isinstance(tensor, DTensor) and not described.local:
            param = dtensor.place(tensor, name, self._job.layout)
            kind = "shard"
        else:
            check_plain(dtensor.local_of(tensor), name)
            param = whole_param(dtensor.local_of(tensor), None)
            if tensor in self._weights:
                kind = "weight"
        param.name = name
        self._add(param, kind)
        # The tensor is held, or a temporary one could hand its id on to the next.
        self._numbers[id(tensor)] = len(self._described), tensor
        self._described.append(described)
        return len(self._described) - 1

    def _describe(self, tensor: Tensor, name: str) -> Described:
        local = dtensor.local_of(tensor)
        described = Described(name, not local.is_cpu)
        if described.on_device and local.device != self._job.device:
            described.device_index = local.device.index
        # A fused optimizer takes a moment's memory to lie as its weight's does.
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
