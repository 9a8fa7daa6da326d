"""A component's Python values as stored, from each stage and each part of a list."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format import trees, values
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import TensorInfo


class _Named(Struct):
    name: str


class _Packed(Struct):
    value: Any
    tensors: list[_Named] = []
    details: Any = {}
    parts: list[_Packed] = []


@dataclass(frozen=True)
class StoredValue:
    value: Any  # still encoded
    details: Any
    _names: list[_Named]
    _saved: Saved
    _rank: int

    def tensor(self, node: Any) -> TensorInfo | None:
        """Return the tensor that a part of ``value`` stands for, if it is one."""
        if (number := trees.tensor_number(node)) is None:
            return None
        if 0 <= number < len(self._names):
            name, saved = self._names[number].name, self._saved
            if tensor := saved.tensors.get(name) or saved.own(self._rank).get(name):
                return tensor
        raise DamagedCheckpointError("a stored value refers to a tensor that it lacks")


def stored_values(saved: Saved, component: str) -> Iterator[StoredValue]:
    is_staged = saved.manifest.components[component].staged
    for rank in saved.homes if is_staged else (0,):
        if data := saved.index(rank).values.get(component):
            first = values.parse(data, _Packed)
            for part in (first, *first.parts):
                yield StoredValue(part.value, part.details, part.tensors, saved, rank)
