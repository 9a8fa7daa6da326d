"""What stands in an unpickled value for an object whose code we do not run."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

MAPPINGS = frozenset({dict, OrderedDict, Counter, defaultdict})
CONTAINERS = MAPPINGS | {list, tuple, set, frozenset, deque}


class Record:
    """A global that a pickle names, or an instance or a call of one. It does nothing.

    Records compare and hash by identity, and may hold one another in a cycle.
    """

    __slots__ = ("_appended", "_items", "args", "name", "state")

    def __init__(
        self, name: str, args: tuple[Any, ...] = (), state: Any = None
    ) -> None:
        self.name = name  # "module.qualname"
        self.args = args  # of the call
        self.state = state  # what `__setstate__` would have been given
        self._items: dict[Any, Any] | None = None
        self._appended: list[Any] | None = None

    @property
    def items(self) -> dict[Any, Any]:
        """Its entries, if it was a kind of dict."""
        if self._items is None:
            self._items = {}
        return self._items

    @property
    def appended(self) -> list[Any]:
        """Its elements, if it was a kind of list."""
        if self._appended is None:
            self._appended = []
        return self._appended

    @property
    def fields(self) -> dict[str, Any]:
        """Its attributes, whether they were in its ``__dict__`` or in slots."""
        state = self.state
        if isinstance(state, dict):
            return state
        match state:
            case (dict() | None as attributes, dict() as slots):
                return {**(attributes or {}), **slots}
        return {}

    def __repr__(self) -> str:
        return f"Record({self.name[:100]!r})"


def held_by(records: list[Record]) -> list[Any]:
    """List the containers that these records hold directly."""
    return [
        held
        for each in records
        for held in (each.args, each.state, each._items, each._appended)
        if type(held) in CONTAINERS and held
    ]
