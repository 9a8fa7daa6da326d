"""Sees past the forms in which different tools keep the same state, for `diff`.

An optimizer may list its weights by position, and a tied one under either name. DCP
turns keys into text and drops empty dicts. Tuples and lists stand for each other.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format import trees
from asyncckpt.format.limits import MAX_DEPTH
from asyncckpt.format.pieces import TensorInfo, component_of
from asyncckpt.format.stored_values import stored_values
from asyncckpt.load.sources.base import CheckpointSource

Leaves = dict[tuple[str, ...], list[Any]]  # stages may differ, so there may be several
_DDP_PREFIX = "module."


class Side:
    """One checkpoint, with its tensors under names that it shares with the other."""

    def __init__(self, source: CheckpointSource) -> None:
        self.source, self.components = source, source.manifest.components
        self.tensors = dict(source.saved.tensors)
        # An optimizer's weights, with their new names.
        self._params: dict[str, str] = {}
        with source.naming_damage():
            self.groups = {
                name: [params for params, _ in self._groups(name, None)]
                for name, component in self.components.items()
                if component.kind == "optimizer"
            }

    def leaves(self, name: str, rank: int) -> Leaves:
        """Return the Python values that a rank, or each stage, kept for an object."""
        found: Leaves = defaultdict(list)
        ranks = None if self.components[name].staged else [rank]
        with self.source.naming_damage():
            for path, value in self._leaves(name, ranks):
                if value not in found[path]:
                    found[path].append(value)
        return found

    def unwrap(self, other: Side) -> None:
        """Take off the prefix that DDP gives to all of a model's keys."""
        for model in self.components.keys() & other.components.keys():
            wrapped = f"{model}/{_DDP_PREFIX}"
            keys = [name for name in self.tensors if name.startswith(f"{model}/")]
            if all(key.startswith(wrapped) for key in keys) and not any(
                name.startswith(wrapped) for name in other.tensors
            ):
                plain = {key: f"{model}/{key.removeprefix(wrapped)}" for key in keys}
                self.tensors = {plain.get(n, n): t for n, t in self.tensors.items()}
                self.rename_params(plain)

    def name_positions(self, other: Side) -> None:
        """Give the weights that an optimizer only counts the other side's names."""
        for name in self.groups.keys() & other.groups.keys():
            own, named = self.groups[name], other.groups[name]
            if list(map(len, own)) == list(map(len, named)):
                self.rename_params(
                    {
                        param: theirs
                        for group, others in zip(own, named, strict=True)
                        for param, theirs in zip(group, others, strict=True)
                        if param.startswith(f"{name}/group_")
                        and not theirs.startswith(f"{name}/")
                    }
                )

    def rename_params(self, new: dict[str, str]) -> None:
        """Move the optimizers' state of these weights, unless the place is taken."""
        moves = {}
        for name, groups in self.groups.items():
            taken = {param for group in groups for param in group}
            for group in groups:
                for at, param in enumerate(group):
                    if new.get(param, param) not in taken:
                        taken.add(new[param])
                        group[at] = self._params[param] = new[param]
                        moves[_stem(name, param)] = _stem(name, new[param])
        tensors = {}
        for name, tensor in self.tensors.items():
            stem, slash, key = name.rpartition("/")
            tensors[moves.get(stem, stem) + slash + key] = tensor
        if len(tensors) == len(self.tensors):
            self.tensors = tensors

    def ties(self) -> list[list[str]]:
        names: dict[TensorInfo, list[str]] = defaultdict(list)
        for name, tensor in self.tensors.items():
            if tensor.aliases and tensor.kind in ("weight", "buffer"):
                names[tensor].append(name)
        return list(names.values())

    def owner(self, name: str) -> str | None:
        return component_of(name, self.components)

    def _groups(
        self, name: str, ranks: list[int] | None
    ) -> Iterator[tuple[list[str], Any]]:
        for stored in stored_values(self.source.saved, name, ranks):
            groups = trees.children(stored.value).get("groups")
            for group in map(trees.children, trees.children(groups).values()):
                params = trees.children(group.get("params")).values()
                yield list(map(str, params)), group.get("options")

    def _leaves(
        self, name: str, ranks: list[int] | None
    ) -> Iterator[tuple[tuple[str, ...], Any]]:
        parts = stored_values(self.source.saved, name, ranks)
        if name not in self.groups:
            for stored in parts:
                yield from _walk(stored.value, ())
            return
        # An optimizer's options go with its weights, however those are grouped.
        for params, options in self._groups(name, ranks):
            leaves = list(_walk(options, ()))
            for param in map(self._renamed, params):
                yield from (((*path, param), value) for path, value in leaves)
        for stored in parts:
            for key, node in trees.children(stored.value).items():
                if key in ("added", "state_dict") and node is not None:
                    yield from _walk(node, ("state",))

    def _renamed(self, param: str) -> str:
        for _ in range(3):  # once for each kind of renaming
            param = self._params.get(param, param)
        return param


def align(first: CheckpointSource, second: CheckpointSource) -> tuple[Side, Side]:
    one, other = Side(first), Side(second)
    pairs = (one, other), (other, one)
    for side, opposite in pairs:
        side.unwrap(opposite)
    for side, opposite in pairs:
        side.name_positions(opposite)
    firsts = {
        name: min(names)
        for side in (one, other)
        for names in side.ties()
        for name in names
    }
    for side, opposite in pairs:
        side.rename_params(firsts)
        # safetensors keeps a tied weight under just one of its names.
        for names in side.ties():
            if lacking := {name for name in names if name not in opposite.tensors}:
                for name in lacking if len(lacking) < len(names) else ():
                    del side.tensors[name]
    return one, other


def _stem(optimizer: str, param: str) -> str:
    return f"{optimizer}/{param.removeprefix(f'{optimizer}/')}"


def _walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the plain values. Tensors are compared by their names."""
    if len(path) > MAX_DEPTH:
        raise DamagedCheckpointError("a stored value nests too deeply")
    if entries := trees.children(node):
        for key, child in entries.items():
            yield from _walk(child, (*path, str(key)))
        return
    payload = node.get("v") if isinstance(node, dict) else node
    is_empty = trees.is_mapping(node) or payload == []
    if not is_empty and trees.tensor_number(node) is None:
        yield path, node
