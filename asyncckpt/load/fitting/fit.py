"""What the parts of a fitting share: the saved state_dicts, and what is decided."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from msgspec import UNSET

from asyncckpt.errors import DamagedCheckpointError, UsageError
from asyncckpt.format import values
from asyncckpt.format.conversion import Step, Weight, shape_of, weights_in
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import Shape
from asyncckpt.format.renames import Renames
from asyncckpt.format.values import TensorRef
from asyncckpt.load.fitting.matching import AmbiguousError, Matching
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.builder import ManifestBuilder
from asyncckpt.load.sources.contents import SAVE_STATE
from asyncckpt.load.sources.imported import Imported, unread_in
from asyncckpt.load.sources.state_dicts import (
    OptimizerState,
    StateDict,
    find_state_dicts,
    leaves,
    parse_optimizer,
    unwrapped_key,
)
from asyncckpt.state.job import Job

UNREADABLE = "Pickled with a class of its own, whose code is not run"
_DDP_PREFIX = "module."


@dataclass(frozen=True, eq=False)
class StoredRef(TensorRef):
    """A tensor of the checkpoint. There is one object for each."""

    dtype: str
    shape: Shape
    used_as: str | None
    tensor: TensorInfo


@dataclass(frozen=True, eq=False)
class ConvertedRef(TensorRef):
    """A tensor that ``step`` puts together from several."""

    dtype: str
    shape: Shape
    used_as: str | None
    step: Step
    sources: dict[str, StoredRef]


@dataclass(frozen=True, eq=False)
class NumberRef(TensorRef):
    """A number that was saved as one, and is loaded as a tensor."""

    value: float
    dtype: str = "float32"
    shape: Shape = ()
    used_as: None = None


def converted(
    step: Step, tensors: Mapping[str, Any]
) -> StoredRef | ConvertedRef | None:
    """Return what ``step`` makes of ``tensors``, or None if they do not fit it."""
    weights = list(weights_in(step))
    sources = {weight.name: tensors.get(weight.name) for weight in weights}
    found = {key: each for key, each in sources.items() if isinstance(each, StoredRef)}
    if (
        len(found) < len(sources)
        or len({each.dtype for each in found.values()}) != 1
        or any(found[weight.name].shape != weight.shape for weight in weights)
    ):
        return None
    first = found[weights[0].name]
    if isinstance(step, Weight):
        return first
    return ConvertedRef(first.dtype, shape_of(step), first.used_as, step, found)


@dataclass
class Fit:
    """``listing`` grows into a checkpoint of ours with just what this rank takes."""

    job: Job
    source: CheckpointSource
    renames: Renames
    asked: Collection[str]  # the live components that are to be loaded
    listing: ManifestBuilder = field(default_factory=ManifestBuilder)
    notes: list[str] = field(default_factory=list)
    misfits: defaultdict[str, list[str]] = field(
        default_factory=lambda: defaultdict(list)
    )
    refused: set[str] = field(default_factory=set)  # components among the misfits
    withheld: set[str] = field(default_factory=set)  # live weights that stay unchanged
    taken: dict[str, StateDict] = field(default_factory=dict)  # by their names
    # The stored tensors that are passed over on purpose, and so are not reported.
    accounted: set[str] = field(default_factory=set)
    # By a live weight's name, how it is made of the saved keys, where those differ.
    steps: dict[str, Step] = field(default_factory=dict)
    places: dict[str, int] = field(default_factory=dict)  # of live keys, as saved
    given: set[int] = field(default_factory=set)  # ids of optimizers saved by position

    def __post_init__(self) -> None:
        self.saved = self.source.saved
        if (raw := self.saved.index(0).imported) is UNSET:
            raise DamagedCheckpointError("it lacks the state_dicts that were imported")
        imported = values.parse(raw, Imported)
        stored = cache(lambda t: StoredRef(t.dtype, t.shape, t.used_as, t))
        tensors = [self.saved.tensors.get(name) for name in imported.tensors]
        if None in tensors:
            raise DamagedCheckpointError("its values refer to a tensor that it lacks")
        self.tree = values.decode(imported.state, list(map(stored, tensors)))
        if not isinstance(self.tree, dict):
            raise DamagedCheckpointError("its state_dicts are malformed")
        self.found = find_state_dicts(self.tree, imported.kinds)
        self._exports = {
            each: component.export
            for each in self.found
            if (component := self.saved.manifest.components.get(each.name))
        }
        self._name_registered()
        self.notes += imported.notes
        self.unreadable = imported.unreadable
        self._matching = Matching(
            self.job, self.asked, self.found, self._overlap, self.notes
        )
        self.optimizer = cache(self._optimizer)

    def choose(
        self, name: str, kind: str, keys: Collection[str] = (), part: int = 0
    ) -> StateDict | None:
        """Return a live object's state_dict, if there is one and no doubt which."""
        try:
            chosen = self._matching.choose(name, kind, keys, part)
        except AmbiguousError as error:
            self.refuse(name, "Ambiguous", str(error))
            return None
        if chosen:
            self.taken[chosen.name] = chosen
        return chosen

    def live_keys(self, saved: Iterable[str], live: Collection[str]) -> dict[str, str]:
        """Return, by what this job calls each of these keys, the key itself."""
        saved = list(saved)
        if not self.renames:
            is_wrapped = all(key.startswith(_DDP_PREFIX) for key in saved) and not any(
                key.startswith(_DDP_PREFIX) for key in live
            )
            prefix = _DDP_PREFIX if is_wrapped else ""
            return {key.removeprefix(prefix): key for key in saved}
        found: dict[str, str] = {}
        renamed = {key: self.renames.apply(key) for key in saved}
        for key, new in renamed.items():
            if new and found.setdefault(new.key, key) != key:
                raise UsageError(
                    f"rename gives both {found[new.key]} and {key} the name {new.key}. "
                    "Map each to a name of its own."
                )
        return {key: key for key, new in renamed.items() if not new} | found

    @property
    def is_save_state(self) -> bool:
        return self.saved.manifest.strategy.startswith(SAVE_STATE)

    def export_of(self, found: StateDict) -> dict[str, Any]:
        """Return what the configs beside a model's weights say of it."""
        return self._exports.get(found, {})

    def is_readable(self, name: str, value: Any) -> bool:
        if unread := unread_in(value):
            self.refuse(name, UNREADABLE, f"{name} holds a {unread}")
        return not unread

    def refuse(self, name: str, reason: str, what: str) -> None:
        self.refused.add(name)
        self.misfits[reason].append(what)

    def account_for(self, value: Any) -> None:
        """Do not report the tensors in ``value`` as left over."""
        self.accounted.update(stored_names(value))

    def _name_registered(self) -> None:
        """Name the objects that ``register_for_checkpointing`` has numbered."""
        if not self.is_save_state:
            return
        by_name, kinds = {each.name: each for each in self.found}, self.job.kinds
        moved = {}
        for number, name in enumerate(self.job.registered):
            if found := by_name.pop(f"object_{number}" if number else "object", None):
                del self.tree[found.path[0]]
                moved[name] = found
        for name, found in moved.items():
            # One that was prepared too has been saved under its own name as well.
            if name and name not in by_name:
                found.name, found.path, found.kind = name, (name,), kinds[name]
                by_name[name], self.tree[name] = found, found.value
        self.found = list(by_name.values())

    def _overlap(self, found: StateDict, live: Collection[str]) -> int:
        keys = found.value if found.kind == "model" else ()
        if found.kind == "optimizer":
            keys = [p for group in self.optimizer(found).groups for p in group.params]
        texts = (unwrapped_key(key) for key in keys if type(key) is str)
        return len(self.live_keys(texts, live).keys() & live)

    def _optimizer(self, found: StateDict) -> OptimizerState:
        return parse_optimizer(found.value, found.name)


def stored_names(value: Any) -> Iterable[str]:
    for leaf in leaves(value):
        if isinstance(leaf, StoredRef):
            yield leaf.tensor.name
        elif isinstance(leaf, ConvertedRef):
            yield from (each.tensor.name for each in leaf.sources.values())
