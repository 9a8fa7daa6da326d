"""Which checkpoints to keep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncckpt.format.best import Best, ranked


@dataclass(frozen=True)
class CommitRecord:
    """A commit with a sound manifest."""

    folder: str
    step: int
    metadata: Mapping[str, Any]
    finite: bool | None = None  # None if its weights were not judged
    is_whole: bool = True  # as far as a listing of its files shows


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any policy keeps it. With no policy, all stay."""

    last: int | None = None
    every: int | None = None
    best: Best | None = None

    @property
    def deletes(self) -> bool:
        return bool(self.last or self.every or self.best)

    def expired(self, oldest_first: Sequence[CommitRecord]) -> list[CommitRecord]:
        """Return what no policy keeps. One that lacks files pushes no other out."""
        whole = [record for record in oldest_first if record.is_whole]
        kept = {r.folder for r in (*self._kept(oldest_first), *self._kept(whole))}
        return [record for record in oldest_first if record.folder not in kept]

    def best_of(self, oldest_first: Sequence[CommitRecord]) -> list[CommitRecord]:
        """The best of all, and the best of those that are not known to hold NaN."""
        if not (best := self.best):
            return []
        scored = ranked(best, oldest_first, lambda record: record.metadata)
        usable = [record for record in scored if record.finite is not False]
        return scored[: best.count] + usable[: best.count]

    @staticmethod
    def last_finite_of(oldest_first: Sequence[CommitRecord]) -> list[CommitRecord]:
        """Return the newest finite one, and newer unjudged ones that may be."""
        kept, has_diverged = [], False
        for record in reversed(oldest_first):
            has_diverged |= record.finite is False
            if record.finite or (record.finite is None and has_diverged):
                kept.append(record)
            if record.finite:
                break
        return kept

    def _kept(self, oldest_first: Sequence[CommitRecord]) -> Sequence[CommitRecord]:
        best = self.best_of(oldest_first)
        if not (self.last or self.every or best):
            # Keep all. Otherwise a misspelt metric would act as keep_last=1.
            return oldest_first
        kept = list(oldest_first[-(self.last or 1) :])  # the newest always stays
        if self.every:  # of a step that was saved again, the latest save
            by_step = {record.step: record for record in oldest_first}
            kept += [r for step, r in by_step.items() if step % self.every == 0]
        return kept + best + self.last_finite_of(oldest_first)
