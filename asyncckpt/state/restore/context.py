"""What the parts of a restoration share while they plan it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from functools import cached_property
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncckpt import strategies
from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.dtypes import is_float, torch_dtype
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import LAYER_KINDS, ReadItem, TensorInfo
from asyncckpt.format.regions import Shape, strides_of, whole
from asyncckpt.format.renames import Renames
from asyncckpt.state.job import Job
from asyncckpt.state.models import digest_of_names
from asyncckpt.state.restore.stored import SavedPart, StoredState
from asyncckpt.strategies.layout import DTYPE_NAMES, Param
from asyncckpt.strategies.optimizers import OptimizerView
from asyncckpt.strategies.subclasses import is_subclass

Step = Callable[[], None]
_MOST_TIED = 8


class GroupSource(NamedTuple):
    """Group ``number`` of the ``total`` that one saved optimizer had."""

    part: SavedPart
    number: int
    total: int


class Context:
    """Collects the plan. Planning may allocate, but changes nothing live."""

    def __init__(
        self,
        job: Job,
        saved: Saved,
        renames: Renames,
        wanted: Collection[str],
        strict: bool,
    ) -> None:
        manifest, layout = saved.manifest, job.layout
        self.job, self.saved, self.strict = job, saved, strict
        # 0.1.0, which judged no weights, saw ranks share a batch only under "TP".
        is_unknown = manifest.finite is None and "TP" not in job.strategy
        self.same_ranks = manifest.world_size == len(layout.ranks) and (
            manifest.tensor_parallel == job.tensor_parallel
            or (is_unknown and manifest.strategy == job.strategy)
        )
        self.same_layout = self.same_ranks and manifest.strategy == job.strategy
        self.stored = StoredState(saved, layout.rank, self.same_ranks, renames, wanted)
        self.find = self.stored.find
        self.items: list[ReadItem] = []
        self.notes: list[str] = []
        self.misfits: defaultdict[str, list[str]] = defaultdict(list)  # by reason
        self.withheld: set[str] = set()  # weights that would mean something else here
        # By id, the tensors among live group options that were given a saved value.
        self.filled_options: dict[int, tuple[str, Any]] = {}
        self.casts: defaultdict[str, list[str]] = defaultdict(list)
        # Each runs before the vote, once the fresh memory is filled, and may refuse.
        # It returns the step that changes the named live object after the vote.
        self.preparations: list[tuple[str, Callable[[], Step]]] = []
        # By id of an optimizer, the saved group that each of its groups stands for.
        self.group_sources: dict[int, list[GroupSource]] = {}
        self._stepped: dict[int, set[str]] = {}

    @cached_property
    def param_names(self) -> set[str]:
        return {name for p in self.job.params for name in (p.name, *p.aliases)}

    @cached_property
    def live_subclasses(self) -> list[Tensor]:
        """The tensors of the job that are of a subclass, whose class a load may use."""
        job = self.job
        found = (
            *(p.live for p in job.layout.params.values()),
            *job.optimizer_state,
            *job.layout.other_tensors,
        )
        return [t for t in found if is_subclass(strategies.shard_of(t))]

    @cached_property
    def has_other_parts(self) -> bool:
        """Whether this rank's lists divide its layers otherwise than the saved ones."""
        job, home = self.job, self.stored.home
        names = Counter(view.name for view in job.models)
        names.update(member.name for member in job.objects if member.kind == "object")
        saved = {name: self.stored.parts(name, home) for name in names}
        if any(parts and len(parts) != names[name] for name, parts in saved.items()):
            return True
        return any(
            parts[view.part].packed.weights != digest_of_names(view)
            for view in job.models
            if len(parts := saved[view.name]) > 1
        )

    @cached_property
    def is_reordered(self) -> bool:
        """Whether ``rename`` gives a model its saved weights in another order."""
        if not self.stored.renames:
            return False
        places = {name: at for at, name in enumerate(self.saved.tensors)}
        for view in self.job.models:
            origins = filter(None, (self.stored.origin(p.name) for p in view.weights))
            order = [places[origin.name] for origin in origins if origin.name in places]
            if order != sorted(order):
                return True
        return False

    @cached_property
    def ties(self) -> list[Renames]:
        """For each two keys of a tied weight, a rule that turns one into the other."""
        tensors = (
            t
            for t in self.saved.manifest.tensors
            if t.aliases and t.kind in LAYER_KINDS
        )
        keys = ({n.rpartition("/")[2] for n in (t.name, *t.aliases)} for t in tensors)
        return [
            Renames.parse(dict([pair]))
            for tied in keys
            for pair in permutations(sorted(tied)[:_MOST_TIED], 2)
        ]

    def holder_of(self, stored: TensorInfo) -> int:
        """Return a saved rank whose values describe a tensor that this rank takes."""
        is_homes = self.stored.is_covered or self.stored.home in self.saved.holders(
            stored
        )
        return self.stored.home if is_homes else self.saved.holders(stored)[0]

    def stepped_names(self, view: OptimizerView) -> set[str]:
        """Return the names of the weights that an optimizer updates."""
        if id(view) not in self._stepped:
            params = (param for holder in view.holders for param, _ in holder.members)
            self._stepped[id(view)] = {n for p in params for n in (p.name, *p.aliases)}
        return self._stepped[id(view)]

    def fits(self, stored: TensorInfo, param: Param, name: str) -> bool:
        """Whether ``stored`` can fill ``param``'s layout. If not, record the reason."""
        if stored.shape != param.shape:
            self.misfits["Shapes differ"].append(
                f"{name} is {list(stored.shape)} in the checkpoint, "
                f"{list(param.shape)} here"
            )
        elif self.stored.is_bound(stored) and not self._is_held_alike(stored, param):
            self.refuse_recut(name)
        else:
            return True
        return False

    def _is_held_alike(self, stored: TensorInfo, param: Param) -> bool:
        """Whether the ranks that stored this copy are those that hold ``param``."""
        layout = self.job.layout
        if not self.stored.is_own(stored) or layout.spans_all(param.rule):
            return False
        if param.rule is None:
            return True
        if {*self.saved.holders(stored)} == {*layout.groups[param.rule.group]}:
            return True
        # 0.1.0, which judged no weights, stored a stage's shards for each rank apart.
        is_old = self.saved.manifest.finite is None and self.same_layout
        return stored.rule is None and is_old

    def refuse_recut(self, name: str) -> None:
        manifest = self.saved.manifest
        self.misfits[
            "Stored for each rank apart, and valid only in the layout that saved it "
            f"({manifest.strategy} on {manifest.world_size} ranks)"
        ].append(name)

    def castable(self, stored: TensorInfo, dtype: torch.dtype, name: str) -> bool:
        live = DTYPE_NAMES[dtype]
        if stored.dtype == live:
            return True
        if not (is_float(stored.dtype) and is_float(live)):
            self.misfits["Types differ"].append(
                f"{name} is {stored.dtype} in the checkpoint, {live} here"
            )
            return False
        if torch.promote_types(torch_dtype(stored.dtype), dtype) != dtype:
            self.casts[f"{stored.dtype} to {live}"].append(name)
        return True

    def fresh(
        self, stored: TensorInfo, device: torch.device | str = "cpu", order: Shape = ()
    ) -> Tensor:
        """A new tensor that will hold all of ``stored`` before the vote."""
        if stored.nbytes > self.saved.manifest.nbytes:
            raise DamagedCheckpointError(
                f"{stored.name} is larger than all that it holds"
            )
        if order and sorted(order) != list(range(len(stored.shape))):
            raise DamagedCheckpointError(f"the order of {stored.name} is malformed")
        data = torch.empty_strided(
            stored.shape,
            strides_of(stored.shape, order),
            dtype=torch_dtype(stored.dtype),
            device=device,
        )
        self.items.append(ReadItem(stored, whole(stored.shape), data, live=False))
        return data
