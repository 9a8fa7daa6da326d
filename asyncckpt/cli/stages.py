"""Compares the Python values of checkpoints whose layers were split in other ways."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from asyncckpt.format import trees
from asyncckpt.format.stored_values import stored_values
from asyncckpt.load.sources.base import CheckpointSource


def are_split_apart(first: CheckpointSource, second: CheckpointSource) -> bool:
    """Whether one has stages, and the other has none or others."""
    has_stages = first.manifest.has_stages or second.manifest.has_stages
    return has_stages and _split(first) != _split(second)


def _split(reader: CheckpointSource) -> object:
    """Return a value that is equal where the same ranks and parts held each tensor."""
    saved, homes = reader.saved, reader.saved.homes
    holders = {t.name: saved.holders(t) for t in reader.manifest.tensors}
    with reader.naming_damage():
        parts = [
            len([*stored_values(saved, name, [rank])])
            for rank in homes
            for name in reader.index(rank).values
        ]
    return reader.manifest.world_size, holders, parts


def leaves(reader: CheckpointSource, name: str) -> set[tuple[trees.Path, str]]:
    """Return an object's Python values from all stages, as no split changes them."""
    with reader.naming_damage():
        parts = stored_values(reader.saved, name, reader.saved.homes)
        return {leaf for part in parts for leaf in _leaves_in(part.value)}


def _leaves_in(node: Any) -> Iterator[tuple[trees.Path, str]]:
    for inner, found in trees.walk(node):
        children = trees.children(found)
        if inner[-2:-1] in (("groups",), ("param_groups",)) and "params" in children:
            # An optimizer's options go with its weights, however those are grouped.
            options = repr(
                {k: v for k, v in children.items() if not str(k).startswith("param")}
            )
            for weight in trees.children(children["params"]).values():
                yield (*inner[:-1], str(weight)), options
        elif not {"groups", "param_groups", "slots"}.intersection(inner):
            is_nested = trees.is_mapping(found) or trees.tensors(found)
            if not is_nested:
                yield inner, repr(found)
