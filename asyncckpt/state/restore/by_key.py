"""Fills a live ``state_dict`` key by key from saved ones, as DCP's load does."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncckpt.format import trees
from asyncckpt.format.renames import Renamed, Renames
from asyncckpt.format.trees import Path
from asyncckpt.state.restore.stored import SavedPart
from asyncckpt.state.restore.tensors import TensorList

# In what get_state_dict gives for an optimizer, a parameter's name follows these.
_STATE, _GROUPS = "state", "param_groups"


class SavedEntry(NamedTuple):
    part: SavedPart
    path: Path  # as it was saved
    node: Any
    is_chosen: bool  # by a rule of ``rename`` that names its rank


class SavedKeys:
    """Every node of some saved parts, by its path in this job. The best comes first."""

    def __init__(
        self, parts: list[SavedPart], renames: Renames, ties: list[Renames]
    ) -> None:
        self._renames, self._ties = renames, ties
        renamed: dict[Path, list[SavedEntry]] = defaultdict(list)
        unchanged: dict[Path, list[SavedEntry]] = defaultdict(list)
        tied: dict[Path, list[SavedEntry]] = defaultdict(list)
        for part in parts:
            for path, node in trees.walk(part.packed.value):
                for table, known in (
                    (unchanged, path),
                    *((tied, p) for p in self.twins_of(path)),
                ):
                    found = renames and _renamed(renames, known, node, part.rank)
                    if found and table is unchanged:
                        table = renamed
                    live, is_chosen = found or (known, False)
                    table[live].append(SavedEntry(part, path, node, is_chosen))
        self.entries = tied | unchanged | renamed

    def twins_of(self, path: Path) -> list[Path]:
        """Return where an optimizer's entry would lie under a tied weight's other keys.

        A whole model's optimizer knows it by one of them, and each stage's by its own.
        """
        found = (_renamed(tie, path, None, None) for tie in self._ties)
        return [twin[0] for twin in found if twin]

    def tensors_at(self, path: Path) -> Iterator[tuple[SavedEntry, int]]:
        for entry in self.entries.get(path, ()):
            if (number := trees.tensor_number(entry.node)) is not None:
                yield entry, number

    def groups_at(self, path: Path) -> dict[str, tuple[SavedPart, Any]]:
        """Return, by a parameter's name, its group among the ``param_groups`` there."""
        renamed: dict[str, tuple[SavedPart, Any]] = {}
        others: dict[str, tuple[SavedPart, Any]] = {}
        for part, _, node, _ in self.entries.get(path, ()):
            for group in trees.children(node).values():
                for name in _params_of(group):
                    new = self._renames.apply(name, [part.rank])
                    (renamed if new else others).setdefault(
                        new.key if new else name, (part, group)
                    )
        known = others | renamed
        twins = (
            (tie.apply(name), group)
            for tie in self._ties
            for name, group in known.items()
        )
        return {twin.key: group for twin, group in twins if twin} | known


def _renamed(
    renames: Renames, path: Path, node: Any, rank: int | None
) -> tuple[Path, bool] | None:
    """Apply ``renames`` to the key in ``path`` that names a parameter, if any."""
    for at, key in enumerate(path):
        if not isinstance(key, str):
            continue
        head, dot, rest = key.partition(".")
        new: Renamed | None
        if dot and head in (_STATE, _GROUPS):
            new, head = renames.apply(rest, [rank]), head + dot
        elif (at and path[at - 1] == _STATE) or (
            (at == len(path) - 1 and trees.tensor_number(node) is not None)
            or key.endswith("_extra_state")
        ):
            new, head = renames.apply(key, [rank]), ""
        else:
            continue
        if new is None:
            return None
        return (*path[:at], head + new.key, *path[at + 1 :]), new.rank is not None
    return None


class Filling:
    """Builds the value to load. ``missing`` lists the live keys that nothing fills."""

    def __init__(self, saved: SavedKeys, tensors: TensorList) -> None:
        self._saved, self._tensors = saved, tensors
        self.missing: list[Path] = []
        self.chosen: list[int] = []  # the tensors that ``rename`` picked by their rank

    def fill(self, live: Any, path: Path = ()) -> Any:
        found = self._saved.entries.get(path)
        if trees.tensor_number(live) is not None:
            return self._tensor(live, path)
        if not found:
            self.missing.append(path)
            return live
        if path[-1:] == (_GROUPS,) and any(
            map(_params_of, trees.children(live).values())
        ):
            return self._groups(live, path)
        has_tensors = bool(trees.tensors(live))
        children = trees.children(live)
        if not (children and (has_tensors or trees.is_mapping(live))):
            return self._tensors.adopt(found[0].part, found[0].node)
        filled = {
            key: self.fill(child, (*path, key))
            for key, child in children.items()
            if has_tensors or (*path, key) in self._saved.entries
        }
        # Beside tensors, a key that is not live is another stage's. Elsewhere it is
        # one that the object has gained while it ran.
        if all(trees.tensor_number(child) is None for child in children.values()):
            saved = trees.children(found[0].node).items()
            filled |= {
                k: v for k, v in saved if k not in filled and not trees.tensors(v)
            }
        return trees.rebuilt(live, filled)

    def _tensor(self, live: Any, path: Path) -> Any:
        for entry, number in self._saved.tensors_at(path):
            number = self._tensors.add(entry.part, number)
            if entry.is_chosen:
                self.chosen.append(number)
            return {**live, "v": number}
        if found := self._saved.entries.get(path):  # It has become a tensor only here.
            return self._tensors.adopt(found[0].part, found[0].node)
        self.missing.append(path)
        return live

    def _groups(self, live: Any, path: Path) -> Any:
        """Give each live group the options of the saved one with its first weight."""
        saved, filled = self._saved.groups_at(path), {}
        for index, group in trees.children(live).items():
            names = _params_of(group)
            if source := next((saved[n] for n in names if n in saved), None):
                ours = trees.children(group)
                options = trees.children(self._tensors.adopt(*source)) | {
                    key: ours[key] for key in ("params", "param_names") if key in ours
                }
                filled[index] = trees.rebuilt(group, options)
            else:
                filled[index] = self.fill(group, (*path, index))
        return trees.rebuilt(live, filled)


def _params_of(group: Any) -> list[str]:
    params = trees.children(group).get("params")
    return [p for p in params if isinstance(p, str)] if isinstance(params, list) else []
