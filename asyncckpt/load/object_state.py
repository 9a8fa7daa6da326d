"""Builds a saved object's state from a checkpoint alone. It needs no live object."""

from __future__ import annotations

from functools import partial
from typing import Any

from msgspec import Struct
from torch import Tensor

from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    MismatchError,
    UnsupportedStateError,
    UsageError,
    format_truncated,
)
from asyncckpt.format import values
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import EXACT_KINDS, TensorInfo
from asyncckpt.format.renames import split_rank
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.omissions import unreadable_kinds
from asyncckpt.load.transfer import read_whole, require_memory
from asyncckpt.state.packing import Packed, PackedTensor
from asyncckpt.strategies import subclasses
from asyncckpt.strategies.optimizers import SavedGroup


class _Groups(Struct):
    groups: list[SavedGroup]


def read_state(reader: CheckpointSource, asked: str) -> Any:
    """Call it inside ``naming_damage``. Several parts give a list."""
    name, rank = _component(reader, asked)
    saved, component = reader.saved, reader.manifest.components[name]
    if component.kind == "model":
        raise UsageError(
            f"{name} is a model. Get its weights one by one with read('{name}/...'), "
            "or all of them with export."
        )
    is_optimizer = component.kind == "optimizer"
    if rank is None and _is_divided(saved, name, is_optimizer):
        choices = format_truncated(f"'{name}@{home}'" for home in saved.homes)
        raise MismatchError(
            f"Each stage saved a {name} of its own, so there is no whole one. Ask for "
            f"one of {choices}."
        )
    ranks = range(reader.manifest.world_size) if rank is None else [rank]
    holder = next((r for r in ranks if name in saved.index(r).values), None)
    if holder is None:
        raise CheckpointNotFoundError(
            f"Rank {rank} saved no {name}. Leave '@{rank}' out, or give another rank."
        )
    states = []
    for part in _parts(saved, name, holder):
        tensors = _Tensors(reader, name, holder, part, is_chosen=rank is not None)
        if is_optimizer:
            groups = _groups(part, name)
            named = [{**tensors.decode(g.options), "params": g.params} for g in groups]
            states.append({"param_groups": named})
        else:
            states.append(tensors.decode(part.value))
    return states if len(states) > 1 else states[0]


def _component(reader: CheckpointSource, asked: str) -> tuple[str, int | None]:
    manifest = reader.manifest
    if isinstance(asked, str) and asked in manifest.components:
        return asked, None
    name, rank = split_rank(str(asked))
    place = reader.place
    if rank is None or name not in manifest.components:
        if reason := unreadable_kinds(reader).get(name):
            raise UnsupportedStateError(f"Cannot read the {name} of {place}: {reason}")
        listed = format_truncated(map(repr, manifest.components), 40)
        raise CheckpointNotFoundError(
            f"{place} has no object {asked!r}. It has {listed}."
        )
    if rank >= manifest.world_size:
        raise CheckpointNotFoundError(
            f"{place} has no {asked!r}: its ranks are 0 to {manifest.world_size - 1}."
        )
    return name, rank


def _is_divided(saved: Saved, name: str, is_optimizer: bool) -> bool:
    """Whether each stage of a pipeline had only a part of it."""
    if is_optimizer:
        return len({str(_params(saved, name, home)) for home in saved.homes}) > 1
    return saved.manifest.components[name].staged and any(
        tensor.kind in EXACT_KINDS and tensor.name.startswith(f"{name}/")
        for tensor in saved.manifest.tensors
    )


def _params(saved: Saved, name: str, rank: int) -> list[list[str]]:
    parts = _parts(saved, name, rank)
    return [group.params for part in parts for group in _groups(part, name)]


def _parts(saved: Saved, name: str, rank: int) -> list[Packed]:
    if (data := saved.index(rank).values.get(name)) is None:
        return []
    first = values.parse(data, Packed)
    return [first, *(first.parts or ())]


def _groups(part: Packed, name: str) -> list[SavedGroup]:
    parsed: _Groups = values.convert(part.value, _Groups, f"its {name} is")
    return parsed.groups


class _Tensors:
    """The tensors among one rank's values. Only those that a value uses are read."""

    def __init__(
        self,
        reader: CheckpointSource,
        name: str,
        rank: int,
        packed: Packed,
        *,
        is_chosen: bool,
    ) -> None:
        self._reader, self._name, self._rank = reader, name, rank
        self._described, self._is_chosen = packed.tensors, is_chosen

    def decode(self, node: Any) -> Any:
        used = dict(map(self._at, _tensor_numbers(node)))
        stored = {n: self._find(n) for t in used.values() for n in t.stored_names()}
        require_memory(sum(tensor.nbytes for tensor in stored.values()), self._name)
        whole = read_whole(self._reader, list(stored.values())) if stored else []
        build = partial(_build, dict(zip(stored, whole, strict=True)))
        tensors = [
            build(used[n]) if n in used else None for n in range(len(self._described))
        ]
        return values.decode(node, tensors, lenient=True)

    def _at(self, number: Any) -> tuple[int, PackedTensor]:
        if type(number) is not int or not 0 <= number < len(self._described):
            raise DamagedCheckpointError("a value refers to a tensor that it lacks")
        described = self._described[number]
        composite = described.composite
        if composite and composite.kind not in subclasses.SPARSE:
            parts = format_truncated(described.stored_names(), 3)
            raise UnsupportedStateError(
                f"{described.name} is a {composite.kind}, which only its own class can "
                f"build. Load the checkpoint into a job, or get {parts} with read."
            )
        return number, described

    def _find(self, name: str) -> TensorInfo:
        saved = self._reader.saved
        tensor = saved.copy_of(name, self._rank) or saved.tensors.get(name)
        if tensor is None:
            raise DamagedCheckpointError(f"it lacks the tensor {name}")
        if not self._is_chosen and saved.is_bound_to_ranks(tensor):
            raise MismatchError(
                f"Each rank stored a {name} of its own, so there is no whole "
                f"{self._name}. For one rank's, ask for '{self._name}@{self._rank}'."
            )
        return tensor


def _build(read: dict[str, Tensor], described: PackedTensor) -> Tensor:
    if (composite := described.composite) is None:
        return read[described.name]
    try:
        parts = {key: read[part.name] for key, part in composite.parts.items()}
        return subclasses.sparse_tensor(composite.kind, parts, composite.shape)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DamagedCheckpointError(
            f"{described.name} is malformed: {error}"
        ) from None


def _tensor_numbers(node: Any) -> list[Any]:
    """List the tensors anywhere in an encoded value, even in the keys of a dict."""
    numbers, nodes = [], [node]
    while nodes:
        node = nodes.pop()
        if isinstance(node, dict) and node.get("$") == "tensor":
            numbers.append(node.get("v"))
        elif isinstance(node, dict | list):
            nodes += node.values() if isinstance(node, dict) else node
    return numbers
