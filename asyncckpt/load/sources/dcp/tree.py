"""Rebuilds the nested state_dict that DCP flattened."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.limits import MAX_DEPTH
from asyncckpt.load.sources.dcp.metadata import NAME, Path
from asyncckpt.load.sources.files import Files

_MOST_HOLES = 1 << 16  # in all lists together


class _Branch(dict[str | int, Any]):
    """A dict or a list that DCP took apart, as opposed to one that it saved whole."""


def nest(leaves: Iterable[tuple[Path, Any]], files: Files) -> dict[str, Any]:
    """Put each value at its path, in which a number is a place in a list."""
    root, what = _Branch(), files.path(NAME)
    for path, value in leaves:
        if not (0 < len(path) <= MAX_DEPTH // 2 and type(path[0]) is str):
            raise DamagedCheckpointError(f"{what} has a path that is malformed")
        node: Any = root
        for key in path[:-1]:
            if type(node) is _Branch:
                node = node.setdefault(key, _Branch())
        if type(node) is not _Branch or path[-1] in node:
            name = ".".join(map(str, path))
            raise DamagedCheckpointError(f"{what} has two values at {name}")
        node[path[-1]] = value
    holes = 0

    def plain(node: Any) -> Any:
        nonlocal holes
        if type(node) is not _Branch:
            return node
        places = [key for key in node if type(key) is int]
        if not places:
            return _with_milestones({key: plain(each) for key, each in node.items()})
        holes += max(places) + 1 - len(places)
        if len(places) < len(node) or min(places) < 0 or holes > _MOST_HOLES:
            raise DamagedCheckpointError(f"{what} has a list that is malformed")
        # DCP stores nothing for an empty dict.
        return [plain(node.get(n, {})) for n in range(max(places) + 1)]

    tree: dict[str, Any] = plain(root)
    return tree


def _with_milestones(state: dict[Any, Any]) -> dict[Any, Any]:
    """DCP turns keys into text, which a MultiStepLR would never find its epoch in."""
    if "last_epoch" in state and type(milestones := state.get("milestones")) is dict:
        with suppress(TypeError, ValueError):
            state["milestones"] = Counter(
                {
                    int(key) if str(key).isdigit() else float(key): count
                    for key, count in milestones.items()
                }
            )
    return state
