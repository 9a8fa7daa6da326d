"""Finds and replaces the parts of an encoded value, without decoding it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.limits import MAX_DEPTH

Path = tuple[str | int, ...]


def tensor_number(node: Any) -> int | None:
    """Return the tensor's place in its component's list, if the node is a tensor."""
    is_tensor = isinstance(node, dict) and node.get("$") == "tensor"
    return node["v"] if is_tensor and type(node.get("v")) is int else None


def is_mapping(node: Any) -> bool:
    while _is_wrapper(node):
        node = node.get("v")
    return isinstance(node, dict) and node.get("$") != "tensor"


def children(node: Any) -> dict[str | int, Any]:
    """Return the entries of a dict or a list of any type, by key or position."""
    while _is_wrapper(node):
        node = node.get("v")
    if isinstance(node, list):
        return dict(enumerate(node))
    if not isinstance(node, dict):
        return {}
    if "$" not in node:
        return node
    return {_key(key): value for key, value in _pairs(node)}


def rebuilt(node: Any, entries: dict[str | int, Any]) -> Any:
    """Return a container of the same type as ``node``, with these ``entries``."""
    if _is_wrapper(node):
        return {**node, "v": rebuilt(node.get("v"), entries)}
    if isinstance(node, list):
        return list(entries.values())
    if "$" not in node and all(type(key) is str and key != "$" for key in entries):
        return entries
    keys = {_key(key): key for key, _ in _pairs(node)}
    return {"$": "dict", "v": [[keys.get(k, k), value] for k, value in entries.items()]}


def walk(node: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield every node with its path, except for the items of a list of scalars."""
    if len(path) > MAX_DEPTH:
        raise DamagedCheckpointError("a stored value nests too deeply")
    yield path, node
    if _is_nested(node) or is_mapping(node):
        for key, child in children(node).items():
            yield from walk(child, (*path, key))


def tensors(node: Any) -> dict[Path, int]:
    """Return the number of each tensor in ``node``, by its path."""
    numbers = ((path, tensor_number(found)) for path, found in walk(node))
    return {path: number for path, number in numbers if number is not None}


def renumbered(node: Any, number_for: Callable[[int], int], depth: int = 0) -> Any:
    """Return ``node`` with each tensor's number replaced."""
    if depth > MAX_DEPTH:
        raise DamagedCheckpointError("a stored value nests too deeply")
    if (number := tensor_number(node)) is not None:
        return {"$": "tensor", "v": number_for(number)}
    if not _is_nested(node):
        return node
    entries = children(node).items()
    return rebuilt(node, {k: renumbered(v, number_for, depth + 1) for k, v in entries})


def _is_nested(node: Any) -> bool:
    return isinstance(node, dict | list) and any(
        isinstance(child, dict | list) for child in children(node).values()
    )


def _is_wrapper(node: Any) -> bool:
    """Whether it only gives its payload a type, such as a tuple or an OrderedDict."""
    return isinstance(node, dict) and node.get("$", "dict") not in ("dict", "tensor")


def _pairs(node: dict[str, Any]) -> list[Any]:
    pairs = node.get("v") if node.get("$") == "dict" else []
    if not (
        type(pairs) is list and all(type(p) is list and len(p) == 2 for p in pairs)
    ):
        raise DamagedCheckpointError("a stored dict is malformed")
    return pairs


def _key(key: Any) -> str | int:
    return key if type(key) in (str, int) else f"\0{key!r}"
