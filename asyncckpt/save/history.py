"""What a process remembers of a run from one save to the next."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakSet

from asyncckpt.save.retention import Record
from asyncckpt.save.reuse import Earlier
from asyncckpt.save.writers import Seen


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
    seen: Seen | None = None  # on rank 0, from its first load or save on
    models: WeakSet[object] = field(default_factory=WeakSet)

    def starts_over_at(self, step: int) -> bool:
        """Whether a save of ``step`` comes from a further job in this process."""
        return self.is_closed and step <= self.step

    def note_commit(self, step: int) -> None:
        self.step, self.is_closed = step, False

    def inherit(self, lineage: str) -> None:
        self.lineage, self.step = lineage, -1

    def resume(self, lineage: str, saved_as: str, seen: Seen | None) -> None:
        """Go on from a checkpoint of the run, which looked as ``seen`` at the load."""
        self.inherit(lineage)
        self.seen = seen
        if seen:
            seen.settled.add(saved_as)

    def note_empty_run(self, seen: Seen | None) -> None:
        """A load found no checkpoint, so this job is to be the run's first."""
        self.seen = seen and replace(seen, any_lineage=True)

    def note_models(self, models: Iterable[object]) -> None:
        """Call it at each save, with the objects that tell one job from the next."""
        self.models = WeakSet(models)

    def note_load(self, folder: str) -> None:
        """The next save may copy what is unchanged from this folder of the run."""
        self.earlier = Earlier(folder)
