"""What a process remembers of a run from one save to the next."""

from __future__ import annotations

from dataclasses import dataclass, field

from asyncckpt.save.retention import Record
from asyncckpt.save.reuse import Earlier


@dataclass
class History:
    """Only one save or load uses it at a time."""

    lineage: str | None = None  # until the first save, or a full load from the run
    # Folders that are damaged, or whose commit may yet land: not counted, not deleted.
    spared: set[str] = field(default_factory=set)
    # Folders that `on_commit` has yet to finish with: counted, but not deleted.
    in_use: set[str] = field(default_factory=set)
    records: dict[str, Record] = field(default_factory=dict)  # by folder
    earlier: Earlier = field(default_factory=Earlier)
    step: int = -1  # of the last commit, unless a full load has come since
    is_closed: bool = False  # by a handle, since that commit
    warned_of_metric: bool = False

    def starts_over_at(self, step: int) -> bool:
        """Whether a save of ``step`` comes from a further job in this process."""
        return self.is_closed and step <= self.step

    def note_commit(self, step: int) -> None:
        self.step, self.is_closed = step, False

    def inherit(self, lineage: str) -> None:
        self.lineage, self.step = lineage, -1

    def note_load(self, folder: str) -> None:
        """The next save may copy what is unchanged from this folder of the run."""
        self.earlier = Earlier(folder)
