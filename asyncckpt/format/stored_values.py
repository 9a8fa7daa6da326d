"""A component's Python values as stored, from each stage and each part of a list."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format import trees, values
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import TensorInfo


class _Composite(Struct):
    parts: dict[str, _Named]


class _Named(Struct):
    name: str
    composite: _Composite | None = None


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
        """Return the tensor that a part of ``value`` stands for, if it is one.

        For a subclass or a sparse tensor, that is the first of its inner ones.
        """
        if (number := trees.tensor_number(node)) is None:
            return None
        if 0 <= number < len(self._names):
            named, saved = self._names[number], self._saved
            while named.composite and named.composite.parts:
                named = next(iter(named.composite.parts.values()))
            name = named.name
            if tensor := saved.tensors.get(name) or saved.own(self._rank).get(name):
                return tensor
        raise DamagedCheckpointError("a stored value refers to a tensor that it lacks")


def stored_values(
    saved: Saved, component: str, ranks: Iterable[int] | None = None
) -> Iterator[StoredValue]:
    """Yield those of ``ranks``: by default, of each stage if the component has any."""
    if ranks is None:
        ranks = saved.homes if saved.manifest.components[component].staged else (0,)
    for rank in ranks:
        if data := saved.index(rank).values.get(component):
            first = values.parse(data, _Packed)
            for part in (first, *first.parts):
                yield StoredValue(part.value, part.details, part.tensors, saved, rank)
