"""Describes tensors that are stored already, as a manifest and an index of ours do."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from asyncckpt.errors import printable
from asyncckpt.format import values
from asyncckpt.format.pieces import Component, Kind, TensorInfo
from asyncckpt.format.rules import Rule
from asyncckpt.format.values import TensorRef


class ManifestBuilder:
    """Collects components, their Python values, and a name for each tensor."""

    def __init__(self) -> None:
        self.components: dict[str, Component] = {}
        self.refs: dict[str, TensorRef] = {}  # by each name
        self.names: dict[TensorRef, str] = {}  # the first name of each that may be tied
        self._tensors: dict[str, TensorInfo] = {}
        self._aliases: dict[str, dict[str, None]] = {}
        self._parts: dict[str, list[dict[str, Any]]] = {}

    @property
    def tensors(self) -> list[TensorInfo]:
        return [
            replace(tensor, aliases=tuple(self._aliases.get(name, ())))
            for name, tensor in self._tensors.items()
        ]

    @property
    def values(self) -> dict[str, Raw]:
        return {
            name: Raw(msgspec.json.encode(first | ({"parts": rest} if rest else {})))
            for name, (first, *rest) in self._parts.items()
        }

    def add_tensor(self, name: str, ref: TensorRef, kind: Kind, *, ties: bool) -> str:
        """List a tensor. If it ``ties``, one that is listed already gains a name."""
        stem, count = name, 1
        while self.refs.setdefault(name, ref) != ref:
            count += 1
            name = f"{stem}#{count}"
        first = self.names.setdefault(ref, name) if ties else name
        if name != first:
            self._aliases.setdefault(first, {})[name] = None
        else:
            # By this rule rank 0 holds all of it, and there are no other copies.
            rule = Rule(chunk=max(prod(ref.shape), 1))
            self._tensors[name] = TensorInfo(
                name, ref.dtype, ref.shape, kind, rule, used_as=ref.used_as
            )
        return name

    def add_value(
        self, name: str, component: Component, packer: ValuePacker, **packed: Any
    ) -> None:
        """Add one object, or one more part of a list. See ``Packed`` for the fields."""
        self.components.setdefault(name, component)
        tensors = [{"name": each} for each in packer.names]
        self._parts.setdefault(name, []).append({**packed, "tensors": tensors})


class ValuePacker:
    """Encodes one object's values, and lists the tensors among them."""

    def __init__(
        self,
        listing: ManifestBuilder,
        name: str,
        kind_of: Callable[[TensorRef], Kind] = lambda ref: "value",
        *,
        ties: bool,
    ) -> None:
        self._listing, self._name, self._kind_of = listing, name, kind_of
        self._ties = ties
        self._weights: dict[TensorRef, int] = {}
        self.names: list[str] = []

    def node(self, value: Any, under: str = "") -> Any:
        stem = f"{self._name}/{under}" if under else self._name
        return values.encode(value, stem, lambda ref, path: self._take(ref, stem, path))

    def _take(self, ref: TensorRef, stem: str, path: tuple[object, ...]) -> int:
        kind, number = self._kind_of(ref), len(self.names)
        name = printable("/".join((stem, *map(str, path or ("value",)))))
        is_weight = kind == "weight"
        name = self._listing.add_tensor(name, ref, kind, ties=self._ties or is_weight)
        if is_weight:
            number = self._weights.setdefault(ref, number)
        if number == len(self.names):
            self.names.append(name)
        return number
