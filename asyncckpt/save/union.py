"""Joins the tensors of ranks that hold different ones into one list, by name. Pure.

It runs on rank 0, before anything is written. One name in several places is one tensor
if the bytes agree, and is then stored once. Otherwise each place stores its own.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from asyncckpt.errors import UnsupportedStateError, format_truncated
from asyncckpt.format import description
from asyncckpt.format.pieces import TensorInfo, with_group
from asyncckpt.format.rules import Group
from asyncckpt.save.holdings import (
    APART,
    DROPPED,
    SOLE,
    Decision,
    Holdings,
    Report,
    ReportRequest,
    compress,
    group_id,
    must_match,
)

# More matrices that begin alike are not tied, but still at their initial value.
_MOST_TIED = 4


@dataclass(eq=False)
class _HeldSet:
    """Tensors that are listed alike, and the ranks or groups that each have them."""

    component: str
    digest: str
    holders: list[Group]  # the first stores whatever is stored once
    actions: list[int] = field(default_factory=list)


@dataclass
class _Copy:
    """The tensor at ``index`` in a set."""

    set: _HeldSet
    index: int
    tensor: TensorInfo
    sample: str

    @property
    def form(self) -> tuple[object, ...]:
        """Only copies of equal form can be compared rank by rank."""
        tensor, members = self.tensor, len(self.set.holders[0])
        kept = tensor.dtype, tensor.used_as, tensor.shape, tensor.kind, tensor.rule
        return self.set.component, *kept, members, self.sample


@dataclass(eq=False)
class _SameName:
    """All the copies that share a name or an alias."""

    copies: list[_Copy]
    is_apart: bool = False
    batch: int = 0  # of the tensors that are hashed together; 0 if it needs no hash
    may_be_tied: bool = False

    @property
    def ranks(self) -> set[int]:
        return {r for c in self.copies for group in c.set.holders for r in group}


class Union:
    """Call `request`, then if that asks for anything `compare`, and then `decide`."""

    def __init__(self, holdings: Sequence[Holdings], groups: Sequence[Group]) -> None:
        """``holdings`` are by rank, and ``groups`` are rank 0's."""
        self.groups = list(groups)  # for the manifest
        self.tensors: list[TensorInfo] = []  # of the staged components
        self.exports: dict[str, dict[str, Any]] = {}
        self.unequal: list[str] = []
        self._by_id = _groups_in(holdings)
        self._numbers = {group: number for number, group in enumerate(groups)}
        for group in self._by_id.values():
            if self._numbers.setdefault(group, len(self.groups)) == len(self.groups):
                self.groups.append(group)
        self._suspects: set[Group] = set()
        sets = self._sets_in(holdings)
        self.staged = sorted(
            {s.component for s in sets if len(s.holders) < len(holdings)}
            | {each.component for of in holdings for each in of.sets if each.group}
        )
        self._sets = [each for each in sets if each.component in self.staged]
        self.homes = sorted({each.holders[0][0] for each in self._sets})
        self._names: list[_SameName] = []

    def request(self) -> ReportRequest | None:
        if not (self._sets or self._by_id):
            return None
        return ReportRequest(
            {each.digest: each.holders[0][0] for each in self._sets},
            sorted({rank for group in self._suspects for rank in group}),
        )

    def compare(self, reports: Sequence[Report]) -> dict[str, bytes]:
        """Take the ranks' reports. Return, by set, the batches that need a hash."""
        self._note_reports(reports)
        copies = []
        for each in self._sets:
            listed = reports[each.holders[0][0]].sets[each.digest]
            each.actions = [APART] * len(listed.tensors)
            for index, found in enumerate(
                zip(listed.tensors, listed.samples, strict=True)
            ):
                copies.append(_Copy(each, index, *found))
        self._names = _by_name(copies)
        for name in self._names:
            name.is_apart = _count(name) > 1 and not _are_comparable(name.copies)
        _mark_ties(name for name in self._names if not name.is_apart)
        # Names that the same sets have share one hash, so that a rank sends only a few.
        numbers: dict[object, int] = {}
        batches: dict[str, list[int]] = {}
        for name in self._names:
            if name.may_be_tied or (_count(name) > 1 and not name.is_apart):
                alone = (
                    name.may_be_tied or len({c.tensor.name for c in name.copies}) > 1
                )
                key = name if alone else tuple(copy.set for copy in name.copies)
                name.batch = numbers.setdefault(key, len(numbers) + 1)
                for copy in name.copies:
                    if copy.set.digest not in batches:
                        batches[copy.set.digest] = [0] * len(copy.set.actions)
                    batches[copy.set.digest][copy.index] = name.batch
        return {digest: compress(found) for digest, found in batches.items()}

    def decide(self, hashes: Sequence[dict[str, dict[int, str]]]) -> Decision:
        """``hashes`` are each rank's, by set and batch, if any were asked for."""
        contents: dict[int, set[tuple[str, ...]]] = {}
        tied: dict[object, _SameName] = {}
        names = []
        for name in self._names:
            if batch := name.batch:
                if batch not in contents:
                    contents[batch] = {
                        tuple(hashes[rank][copy.set.digest][batch] for rank in group)
                        for copy in name.copies
                        for group in copy.set.holders
                    }
                name.is_apart = len(contents[batch]) > 1
            if name.may_be_tied and not name.is_apart:
                first = tied.setdefault((name.copies[0].form, *contents[batch]), name)
                if first is not name:
                    first.copies += name.copies
                    continue
            names.append(name)
        for name in names:
            self.tensors += self._apart(name) if name.is_apart else [self._sole(name)]
        return Decision(
            self.staged,
            {key: self._numbers[group] for key, group in self._by_id.items()},
            {s.digest: (compress(s.actions), s.holders[0][0]) for s in self._sets},
        )

    def _sets_in(self, holdings: Sequence[Holdings]) -> list[_HeldSet]:
        sets: dict[str, _HeldSet] = {}
        samples: dict[tuple[str, Group], list[str]] = {}
        for rank, of_rank in enumerate(holdings):
            for holding in of_rank.sets:
                digest = holding.digest
                group = self._by_id.get(holding.group) if holding.group else (rank,)
                if group is None:
                    raise _disagreement(holding.component, [rank])
                if digest not in sets:
                    sets[digest] = _HeldSet(holding.component, digest, [])
                if (digest, group) not in samples:
                    sets[digest].holders.append(group)
                samples.setdefault((digest, group), []).append(holding.replicas)
        for (digest, group), found in samples.items():
            if len(found) != len(group):
                raise _disagreement(sets[digest].component, group)
            if len(set(found)) > 1:
                self._suspects.add(group)
        return list(sets.values())

    def _note_reports(self, reports: Sequence[Report]) -> None:
        for component in self.staged:
            found = [r.exports[component] for r in reports if component in r.exports]
            self.exports[component] = description.merge(found)
        for each in self._sets:
            listed = reports[each.holders[0][0]].sets[each.digest].tensors
            for group in self._suspects.intersection(each.holders):
                self.unequal += [
                    tensor.name
                    for tensor in listed
                    if len({reports[r].replicas.get(tensor.name) for r in group}) > 1
                ]

    def _sole(self, name: _SameName) -> TensorInfo:
        first, *others = name.copies
        first.set.actions[first.index] = SOLE
        for copy in others:
            copy.set.actions[copy.index] = DROPPED
        tensor = self._listed(first)
        if others:
            names = dict.fromkeys(n for copy in name.copies for n in _names_of(copy))
            tensor = replace(tensor, aliases=tuple(names)[1:])
        return tensor

    def _apart(self, name: _SameName) -> list[TensorInfo]:
        """List the first copy under each name. The others are only in indexes."""
        listed, taken = [], set[str]()
        for copy in name.copies:
            if copy.tensor.name not in taken:
                aliases = tuple(n for n in copy.tensor.aliases if n not in taken)
                listed.append(
                    replace(self._listed(copy), aliases=aliases, per_rank=True)
                )
                taken.update(_names_of(copy))
        return listed

    def _listed(self, copy: _Copy) -> TensorInfo:
        group = copy.set.holders[0]
        if copy.tensor.rule:
            return with_group(copy.tensor, self._numbers[group])
        return replace(copy.tensor, home=group[0])


def _groups_in(holdings: Sequence[Holdings]) -> dict[str, Group]:
    """Return, by id, the groups on which all of their members agree."""
    members = defaultdict(list)
    for rank, of_rank in enumerate(holdings):
        for key, position in of_rank.positions.items():
            members[key].append((position, rank))
    groups = {k: tuple(rank for _, rank in sorted(m)) for k, m in members.items()}
    return {key: group for key, group in groups.items() if group_id(group) == key}


def _by_name(copies: list[_Copy]) -> list[_SameName]:
    known: dict[str, _SameName] = {}
    names = []
    for copy in copies:
        linked = list(dict.fromkeys(known[n] for n in _names_of(copy) if n in known))
        if not linked:
            names.append(_SameName([]))
        name, *others = linked or names[-1:]
        added = [moved for other in others for moved in other.copies] + [copy]
        for other in others:  # This copy's aliases show them to be one.
            other.copies = []
        name.copies += added
        known.update((n, name) for each in added for n in _names_of(each))
    return [name for name in names if name.copies]


def _are_comparable(copies: list[_Copy]) -> bool:
    return (
        all(must_match(copy.tensor) for copy in copies)
        and len({copy.form for copy in copies}) == 1
        and max(Counter(copy.set for copy in copies).values()) == 1
    )


def _mark_ties(names: Iterable[_SameName]) -> None:
    """Mark the matrices that may be equal to one of another name on other ranks.

    Nothing else shows that a first stage's embedding is a last stage's output layer.
    """
    alike = defaultdict(list)
    for name in names:
        if (first := name.copies[0]).sample and len(first.tensor.shape) > 1:
            alike[first.form].append(name)
    for found in alike.values():
        if 1 < len(found) <= _MOST_TIED:
            ranks = [name.ranks for name in found]
            if sum(map(len, ranks)) == len(set.union(*ranks)):
                for name in found:
                    name.may_be_tied = True


def _count(name: _SameName) -> int:
    return sum(len(copy.set.holders) for copy in name.copies)


def _names_of(copy: _Copy) -> tuple[str, ...]:
    return copy.tensor.name, *copy.tensor.aliases


def _disagreement(component: str, ranks: Sequence[int]) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"The ranks that shard or replicate {component} together with rank "
        f"{format_truncated(ranks)} differ in its tensors' names, shapes or types, so "
        "nothing was saved. All ranks of a stage must have the same objects and update "
        "the same parameters."
    )
