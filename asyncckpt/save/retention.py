"""Which checkpoints to keep."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from asyncckpt.format.best import Best, ranked


@dataclass(frozen=True)
class Record:
    """A sound commit, as far as is known."""

    folder: str
    step: int
    metadata: Mapping[str, Any]


@dataclass(frozen=True)
class Retention:
    """A checkpoint stays if any policy keeps it. With no policy, all stay."""

    last: int | None = None
    every: int | None = None
    best: Best | None = None

    @property
    def deletes(self) -> bool:
        return bool(self.last or self.every or self.best)

    def expired(self, oldest_first: Sequence[Record]) -> list[Record]:
        if not self.deletes:
            return []
        kept = list(oldest_first[-(self.last or 1) :])  # the newest always stays
        if self.every:  # of a step that was saved again, the latest save
            by_step = {record.step: record for record in oldest_first}
            kept += [r for step, r in by_step.items() if step % self.every == 0]
        if self.best:
            scored = ranked(self.best, oldest_first, lambda r: r.metadata)
            if not (scored or self.last or self.every):
                return []  # a misspelt metric must not act as keep_last=1
            kept += scored[: self.best.count]
        folders = {record.folder for record in kept}
        return [record for record in oldest_first if record.folder not in folders]
