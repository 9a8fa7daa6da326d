"""What a process remembers of a run from one save to the next."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from asyncckpt.format.names import Attempt
from asyncckpt.format.pieces import State
from asyncckpt.save.finite import WeightCheck
from asyncckpt.save.holdings import RankSets
from asyncckpt.save.plan import SavePlan
from asyncckpt.save.retention import CommitRecord
from asyncckpt.save.reuse import PreviousShards
from asyncckpt.storage.rivals import KnownFolders

_Models = list[Callable[[], object]]  # weak references


@dataclass(frozen=True)
class _LastCommit:
    attempt: Attempt
    models: _Models
    weights: str  # their fingerprint
    first_step: int | None  # of the lineage; None if that began before a load


@dataclass
class History:
    """A process's memory of one run. Only one save or load uses it at a time.

    But a local save beside a drain uses ``per_rank_names``, and what is cached by plan.
    """

    lineage: str | None = None  # None until the first save, or a full load from the run
    seen: KnownFolders | None = None  # on rank 0, from its first load or save on
    # On rank 0, the lineage's saves that a load went back on. Each manifest lists them,
    # since a roll-back leaves no other trace once the steps have passed them again.
    abandoned: tuple[str, ...] = ()
    # Folders that are damaged, or whose commit may yet land: not counted, not deleted.
    spared: set[str] = field(default_factory=set)
    # Folders that `on_commit` has yet to finish with: counted, but not deleted.
    in_use: set[str] = field(default_factory=set)
    # What the last pruning removed. A hierarchical bucket may go on listing a folder.
    removed: set[str] = field(default_factory=set)
    left_empty: set[str] = field(default_factory=set)  # removed twice, so given up
    # Names that are stored for each rank, even if they are replicated weights.
    per_rank_names: frozenset[str] = frozenset()
    records: dict[str, CommitRecord] = field(default_factory=dict)  # by folder
    earlier: PreviousShards = field(default_factory=PreviousShards)
    is_closed: bool = False  # whether a checkpointer was closed since the last commit
    # whether pruning has finished since the last load or the start of a save
    is_pruned: bool = False
    warned_of_metric: bool = False
    warned_of_memory: bool = False
    last_finite_hint: str | None = None  # kept while saves go on being non-finite
    _last: _LastCommit | None = None  # unless a full load has come since
    _is_resumed: bool = False
    _models: _Models = field(default_factory=list)  # of the save in flight
    _weight_check: WeightCheck | None = None
    _sets: RankSets | None = None

    @property
    def committed(self) -> str | None:
        """The folder of the last commit."""
        return self._last.attempt.folder if self._last else None

    def weight_check(self, plan: SavePlan) -> WeightCheck:
        if self._weight_check is None or self._weight_check.plan is not plan:
            self._weight_check = WeightCheck(plan)
        return self._weight_check

    def sets(self, plan: SavePlan, state: State, rank: int) -> RankSets:
        if self._sets is None or self._sets.plan is not plan:
            self._sets = RankSets(plan, state, rank)
        return self._sets

    def note_models(self, models: Iterable[object]) -> None:
        """Record the objects that tell one job from the next. Call it at each save."""
        try:
            self._models = [weakref.ref(model) for model in models]
        # A class with __slots__. Then only the steps and weights can tell.
        except TypeError:
            self._models = []

    def needs_fingerprint(self, step: int) -> bool:
        """Whether `starts_over_at` looks at the weights."""
        last = self._last
        return bool(self.is_closed and last and step == last.first_step)

    def starts_over_at(self, step: int, weights: str) -> bool:
        """Whether a save of ``step`` belongs to a new job in this process.

        A lower step does, after a close. The same step does if the models are other
        objects, or if it was the job's only step and the weights differ, as in a sweep.
        """
        last = self._last
        if not (last and self.is_closed) or step > last.attempt.step:
            return False
        models = {id(model()) for model in self._models}
        are_same = models <= {id(model()) for model in last.models}
        return (
            step < last.attempt.step
            or not are_same
            or (step == last.first_step and weights != last.weights)
        )

    def note_commit(self, attempt: Attempt, weights: str) -> None:
        first = None if self._is_resumed else attempt.step
        if self._last and self._last.attempt.lineage == attempt.lineage:
            first = self._last.first_step
        self._last = _LastCommit(attempt, self._models, weights, first)
        self.is_closed = False

    def begin(self, lineage: str) -> None:
        self.lineage, self._last, self._is_resumed = lineage, None, False
        self.is_pruned, self.last_finite_hint = False, None

    def resume(
        self,
        lineage: str,
        saved_as: str,
        seen: KnownFolders | None,
        abandoned: Collection[str] = (),
    ) -> None:
        """Go on from a checkpoint of the run, which looked as ``seen`` at the load.

        ``abandoned`` is what that checkpoint's manifest lists.
        """
        self.begin(lineage)
        self.abandoned = _abandoned(saved_as, seen, set(abandoned)) if seen else ()
        self._is_resumed = True
        self._note_survey(seen)
        if seen:
            seen.settled.add(saved_as)

    def note_empty_run(self, seen: KnownFolders | None) -> None:
        """Record that a load found no checkpoint, so this job is the run's first."""
        self._note_survey(seen)
        if seen:
            seen.any_lineage = True

    def note_load(self, folder: str) -> None:
        """Record a load from ``folder``, whose shards the next save may copy."""
        self.earlier = PreviousShards(folder)

    def _note_survey(self, seen: KnownFolders | None) -> None:
        if seen and self.seen:  # This process's own earlier attempts may still land.
            seen.settled |= self.seen.settled
        self.seen = seen


def _abandoned(loaded: str, seen: KnownFolders, before: set[str]) -> tuple[str, ...]:
    """Return the run's saves of this lineage that ``loaded`` does not descend from."""
    own, found = Attempt.parse(loaded), []
    for name in sorted(seen.settled | seen.unfinished):
        other = Attempt.parse(name)
        if not (own and other and other.lineage == own.lineage):
            continue
        if name in before or (other.serial, other.step) > (own.serial, own.step):
            found.append(name)
    return tuple(found)
