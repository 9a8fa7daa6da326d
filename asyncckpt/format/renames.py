"""The ``rename`` of a load: what this job calls the checkpoint's parameters."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from asyncckpt.errors import UsageError

_OF_RANK = re.compile(r"(.*)@([0-9]{1,9})", re.DOTALL)
_SAMPLES, _CANDIDATES = 32, 8


class _Rule(NamedTuple):
    old: str
    rank: int | None  # if it applies only to what this saved rank held
    new: str


class Renamed(NamedTuple):
    key: str
    rank: int | None  # the saved rank whose copy was asked for, if any


def split_rank(name: str) -> tuple[str, int | None]:
    """Take apart ``name@3``, which means the copy that rank 3 held."""
    match = _OF_RANK.fullmatch(name)
    return (match[1], int(match[2])) if match else (name, None)


@dataclass(frozen=True)
class Renames:
    """Replaces a dotted prefix. The longest wins, and then one that names a rank."""

    rules: tuple[_Rule, ...] = ()

    @staticmethod
    def parse(rename: object) -> Renames:
        if rename is None:
            return Renames()
        if not isinstance(rename, Mapping) or not all(
            isinstance(text, str) for pair in rename.items() for text in pair
        ):
            raise UsageError(
                "rename must map the checkpoint's prefixes to this job's, as in "
                f"{{'layers.2': 'layers.0'}}, not {rename!r}."
            )
        rules = []
        for key, new in rename.items():
            old, rank = split_rank(key)
            rules.append(_Rule(old.rstrip("."), rank, new.rstrip(".")))
        rules.sort(key=lambda rule: (-len(rule.old), rule.rank is None))
        return Renames(tuple(rules))

    def __bool__(self) -> bool:
        return bool(self.rules)

    @property
    def ranks(self) -> list[int]:
        return sorted({rule.rank for rule in self.rules if rule.rank is not None})

    def apply(self, key: str, ranks: Container[int | None] = ()) -> Renamed | None:
        """Rename a parameter or module that ``ranks`` held. None if no rule applies."""
        for old, rank, new in self.rules:
            if (rank is not None and rank not in ranks) or not key.startswith(old):
                continue
            rest = key[len(old) :] if old else f".{key}"
            if rest[:1] in ("", ".", "/"):
                return Renamed(new + rest if new else rest.removeprefix("."), rank)
        return None


def suggest_rule(
    saved: Sequence[str], live: Sequence[str]
) -> tuple[str, str, int] | None:
    """Return the two prefixes that match the most keys, and how many they match.

    One that mends less than half of either side is more likely chance than a remedy.
    """
    by_last = defaultdict(list)
    for key in live:
        by_last[key.rpartition(".")[2]].append(key.split("."))
    votes: Counter[tuple[str, str]] = Counter()
    for key in saved[:: len(saved) // _SAMPLES + 1]:
        for other in by_last[key.rpartition(".")[2]]:
            theirs, ours = key.split("."), list(other)
            while theirs and ours and theirs[-1] == ours[-1]:
                del theirs[-1], ours[-1]
            votes[".".join(theirs), ".".join(ours)] += 1
    wanted, best = set(live), None
    likeliest = sorted(votes, key=lambda rule: (-votes[rule], len("".join(rule))))
    for old, new in likeliest[:_CANDIDATES]:
        renamed = map(Renames.parse({old: new}).apply, saved)
        count = sum(found.key in wanted for found in renamed if found)
        is_remedy = old != new and 2 * count >= min(len(saved), len(live))
        if is_remedy and (best is None or count > best[2]):
            best = old, new, count
    return best
