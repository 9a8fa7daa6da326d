"""Plans the load of an object that has only ``state_dict`` and ``load_state_dict``.

It is given what one saved object returned, unless its layers have moved between ranks
or parts, or are renamed. Then its live ``state_dict`` is filled by key. Either way,
weights and moments are read into the tensors that it returns.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, partial
from itertools import islice
from types import CodeType
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from asyncckpt import rng, strategies
from asyncckpt.errors import format_truncated, printable
from asyncckpt.format import trees
from asyncckpt.format.dtypes import is_float
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import EXACT_KINDS, TensorInfo
from asyncckpt.format.trees import Path
from asyncckpt.state.extras import view_of
from asyncckpt.state.guard import run_guarded
from asyncckpt.state.held import Held, memory_of
from asyncckpt.state.job import Job
from asyncckpt.state.models import place
from asyncckpt.state.packing import PackedTensor
from asyncckpt.state.restore.by_key import Filling, SavedKeys
from asyncckpt.state.restore.context import Context
from asyncckpt.state.restore.models import APART, MISSING, UNEXPECTED, plan_comparison
from asyncckpt.state.restore.stored import SavedPart, StoredName
from asyncckpt.state.restore.tensors import LiveValue, TensorList, stored_in
from asyncckpt.state.sources import Member
from asyncckpt.strategies import subclasses
from asyncckpt.strategies.layout import DTYPE_NAMES

_GETTERS = frozenset(
    ("get_state_dict", "get_model_state_dict", "get_optimizer_state_dict")
)


class StatefulLoad:
    """Constructing it asks the object for its state. Then `claim`, and then `plan`."""

    def __init__(self, job: Job, saved: Saved, member: Member) -> None:
        self.member, self._saved = member, saved
        prefix = f"{member.name}/"
        self._listed = [t for t in saved.manifest.tensors if t.name.startswith(prefix)]
        self._live = LiveValue(None, member.name)
        is_alone = len(job.layout.ranks) == saved.manifest.world_size == 1
        held = Held(member.obj, job.layout)
        has_tensors = bool(self._listed) or (
            job.layout.rank < saved.manifest.world_size
            and any(name.startswith(prefix) for name in saved.own(job.layout.rank))
        )
        is_moved = saved.manifest.strategy != job.strategy
        is_sharded = any(tensor.kind == "shard" for tensor in self._listed)
        if has_tensors and (
            is_moved
            or is_sharded
            or not is_alone
            or job.has_parts
            or any(tensor.inner for tensor in self._listed)
            or _is_for_dcp(member.obj)
            or held.modules
            or held.optimizers
        ):
            self._ask(job, may_gather=is_moved or is_sharded, must_work=is_sharded)
        self._held = Held(member.obj, job.layout)  # with the state that it has now
        weights = [p for module in self._held.modules for p in module.parameters()]
        job.layout.other_tensors += (*self._live.listed, *weights)
        self.wrappers = list(
            filter(subclasses.is_subclass, map(strategies.shard_of, weights))
        )

    @property
    def live_names(self) -> list[str]:
        return [self._name_of(path) for path in self._live.tensors]

    @property
    def live_tensors(self) -> Iterable[Tensor]:
        return self._live.listed

    @property
    def best_part(self) -> SavedPart:
        return self._parts[0]

    def claim(self, context: Context) -> None:
        """Find the saved parts that have this object's tensors, and claim those."""
        self._context, stored = context, context.stored
        name, number, wanted = self.member.name, self.member.part, self._live.tensors
        self._parts = stored.candidates(name, number)
        self._own = self._parts[:1]  # what this very object saved, if nothing has moved
        if not (wanted and self._parts):
            return
        self._paths = {part: trees.tensors(part.packed.value) for part in self._parts}
        if stored.renames or any(
            all(path not in paths for paths in self._paths.values()) for path in wanted
        ):
            self._parts = stored.candidates(name, number, everywhere=True)
            others = (part for part in self._parts if part not in self._paths)
            self._paths |= {p: trees.tensors(p.packed.value) for p in others}
        if not stored.renames:
            self._parts.sort(key=lambda part: -len(self._paths[part].keys() & wanted))
        for path in wanted:
            for entry, at in self._keys.tensors_at(path):
                rank = entry.part.rank if entry.is_chosen else None
                names = self._stored_names(entry.part, entry.path, at)
                names += map(self._name_of, self._keys.twins_of(entry.path))
                stored.claim(StoredName(name, rank) for name in names)

    def plan(self, shared: set[int | None]) -> tuple[Any, list[Tensor]] | None:
        """Return the value to load and its tensors, or None if it does not fit.

        Memory in ``shared`` is also some other object's, and is never filled in place.
        """
        if not self._parts:
            self._context.misfits[MISSING].append(self.member.name)
            return None
        if self._live.tensors and self._has_moved():
            return self._plan_by_key(shared)
        if not self._is_rearranged():
            self._parts = self._own
        part = self._parts[0]
        tensors = TensorList(self._context, part)
        if not (
            self._fits_as_saved(part, tensors)
            and self._is_placed(part.packed.value, tensors)
        ):
            return None
        self._compare_ties(part.packed.value, tensors)
        templates = self._live.templates(part.packed.value)
        in_place = self._in_place(part.packed.value, tensors, shared)
        found = tensors.plan(templates, in_place)
        return None if found is None else (part.packed.value, found)

    def _ask(self, job: Job, *, may_gather: bool, must_work: bool) -> None:
        state_dict = self.member.obj.state_dict
        # Other ranks may not get here, so it must run no collective.
        if not may_gather:
            state_dict = partial(run_guarded, state_dict, (), collectives=False)
        try:
            with rng.unchanged(job.device):
                self._live = LiveValue(state_dict(), self.member.name)
        except Exception:  # An object need not have any state before its first step.
            if must_work:
                raise

    @cached_property
    def _keys(self) -> SavedKeys:
        return SavedKeys(self._parts, self._context.stored.renames, self._context.ties)

    def _is_rearranged(self) -> bool:
        context = self._context
        return context.stored.is_resplit or context.has_other_parts

    def _has_moved(self) -> bool:
        """Whether the object has another share of the layers than it saved."""
        context, stored = self._context, self._context.stored
        part = (self._parts if self._is_rearranged() else self._own)[0]
        paths, wanted = self._paths[part], self._live.tensors

        def has_moved(source: SavedPart, path: Path, number: int) -> bool:
            is_exact = stored_in(context, source, number).kind in EXACT_KINDS
            name = self._stored_names(source, path, number)[0]
            return stored.is_claimed(name) and (
                context.has_other_parts
                or stored.may_have_moved(name)
                or (is_exact and source.rank == part.rank and context.job.has_parts)
            )

        for path in wanted:
            for entry, number in islice(self._keys.tensors_at(path), 1):
                if entry.path != path or entry.is_chosen:  # It is renamed.
                    return True
                if path not in paths and has_moved(entry.part, path, number):
                    return True
        return any(has_moved(part, p, paths[p]) for p in paths.keys() - wanted.keys())

    def _plan_by_key(self, shared: set[int | None]) -> tuple[Any, list[Tensor]] | None:
        context, live = self._context, self._live
        tensors = TensorList(context)
        # The live tensors that nothing fills come last in the list, counted backwards.
        filling = Filling(self._keys, tensors)
        node = filling.fill(trees.renumbered(live.node, lambda number: -1 - number))
        for number in filling.chosen:
            context.stored.choose(tensors.stored[number])
        if filling.missing:
            context.misfits[MISSING] += map(self._name_of, filling.missing)
        self._report_unclaimed(
            self._listed, {t.name for t in tensors.stored if not t.aliases}
        )
        if not self._is_placed(node, tensors):
            return None
        self._compare_ties(node, tensors)
        templates = {n: t for n, t in live.templates(node).items() if n >= 0}
        in_place = self._in_place(node, tensors, shared)
        # A held weight of another shape is reported now, and not by its module later.
        in_place |= {
            n
            for n, t in templates.items()
            if self._held.weight_of(t) is not None
            and not tensors.described[n].composite
            and t.shape != tensors.stored[n].shape
        }
        planned = tensors.plan_each(templates, in_place)
        found = [templates.get(n) if t is None else t for n, t in enumerate(planned)]
        fitting = [tensor for tensor in found if tensor is not None]
        return (
            (node, fitting + live.listed[::-1]) if len(fitting) == len(found) else None
        )

    def _fits_as_saved(self, part: SavedPart, tensors: TensorList) -> bool:
        """Whether the part has all that the object holds here, and nothing is lost."""
        context, stored, name = self._context, self._context.stored, self.member.name
        bound = [t for t in tensors.stored if t.kind == "weight" and stored.is_bound(t)]
        if not all(map(stored.is_own, bound)):
            context.refuse_recut(f"the weights in {name}")
            return False
        here = sum(member.name == name for member in context.job.objects)
        has_fewer_parts = len(stored.parts(name, part.rank)) > here
        if has_fewer_parts or stored.is_resplit or not context.same_ranks:
            # What other stages or parts had would be lost. Other ranks' values are not.
            is_split = has_fewer_parts or (
                stored.is_resplit and context.saved.is_staged(f"{name}/")
            )
            exact = [t for t in self._listed if is_split or t.kind in EXACT_KINDS]
            paths = trees.tensors(part.packed.value).items()
            self._report_unclaimed(
                exact, {n for p in paths for n in self._stored_names(part, *p)}
            )
        wanted = self._live.tensors
        absent = [path for path in wanted if path not in self._paths[part]]
        lacking = list(map(self._name_of, absent))
        keyed = [self._name_of(path) for path in absent if not _is_positional(path)]
        if not (lacking and tensors.stored):
            return True
        if (
            (bound and not context.saved.manifest.homes)
            or (self._held.modules and not context.same_ranks)
            or self._elsewhere(keyed)
        ):
            context.refuse_recut(format_truncated(lacking, 4))
            return False
        context.notes.append(
            f"The checkpoint has no {format_truncated(lacking, 4)}, so {name} was "
            "given its state without them."
        )
        return True

    def _is_placed(self, node: Any, tensors: TensorList) -> bool:
        """Refuse state that goes with weights by position, if those have moved."""
        context = self._context
        if not (tensors.stored and (self._is_rearranged() or context.is_reordered)):
            return True
        weights = context.saved.manifest.tensors
        shapes = {t.shape for t in weights if t.kind in EXACT_KINDS and t.shape}
        if unplaced := [
            self._name_of(path)
            for path, number in trees.tensors(node).items()
            if 0 <= number < len(tensors.stored)
            and tensors.stored[number].shape in shapes
            and _is_positional(path)
        ]:
            context.refuse_recut(format_truncated(unplaced, 4))
        return not unplaced

    def _compare_ties(self, node: Any, tensors: TensorList) -> None:
        """Have a weight compared that one dict has twice here, but not in the save."""
        context, paths = self._context, defaultdict(list)
        for path, live in self._live.tensors.items():
            if self._held.weight_of(live) is not None:
                paths[path[:-1], view_of(live)].append(path)
        tied = [found for found in paths.values() if len(found) > 1]
        numbers = trees.tensors(node) if tied else {}
        for found in tied:
            known = (numbers[path] for path in found if numbers.get(path, -1) >= 0)
            copies = list(dict.fromkeys(tensors.stored[number] for number in known))
            if len(copies) > 1 and not any(copy.inner for copy in copies):
                live, name = self._live.tensors[found[0]], self._name_of(found[0])
                param = place(live, name, None, context.job.layout)
                param.name = name
                if not plan_comparison(context, param, copies):
                    context.misfits[APART].append(" and ".join(t.name for t in copies))

    def _report_unclaimed(self, listed: list[TensorInfo], given: set[str]) -> None:
        context = self._context
        texts = [
            f"{name} {list(tensor.shape)}"
            for tensor in listed
            for name in (tensor.name, *tensor.aliases)
            if name not in given and not context.stored.is_claimed(name)
        ]
        if texts:  # Another part of the list may have reported them already.
            context.misfits[UNEXPECTED] = [
                *dict.fromkeys(context.misfits[UNEXPECTED] + texts)
            ]

    def _stored_names(self, part: SavedPart, path: Path, number: int) -> list[str]:
        """Return the names of what lies at a saved path, which may be aliases."""
        stored = stored_in(self._context, part, number)
        described, name = part.packed.tensors[number], self._name_of(path)
        tied = [
            name + own.removeprefix(described.name) for own in described.stored_names()
        ]
        return tied if tied and tied[0] in stored.aliases else described.stored_names()

    def _in_place(
        self, node: Any, tensors: TensorList, shared: set[int | None]
    ) -> set[int]:
        """Return the numbers of the tensors that can be read into the live ones.

        Unless an object is written for that, its memory may be a default that it
        shares, or one that its ``load_state_dict`` clears first.
        """
        numbers = trees.tensors(node) if self._live.tensors else {}
        uses = defaultdict(set)
        for path, live in self._live.tensors.items():
            uses[memory_of(live)].add((numbers.get(path), view_of(live)))
        templates = defaultdict(set)
        for memory, found in uses.items():
            for number, _ in found:
                templates[number].add(memory)
        is_for_dcp, chosen = _is_for_dcp(self.member.obj), set()
        for path, live in self._live.tensors.items():
            number, memory = numbers.get(path, -1), memory_of(live)
            if (
                not 0 <= number < len(tensors.stored)
                or memory is None
                or memory in shared
            ):
                continue
            stored, is_held = tensors.stored[number], self._held.has(live)
            if (
                (is_for_dcp or isinstance(live, DTensor))
                and len(uses[memory]) == 1
                and self._can_fill(live, tensors.described[number], stored, is_held)
            ):
                chosen.add(number)
        return {number for number in chosen if len(templates[number]) == 1}

    def _can_fill(
        self, live: Tensor, described: PackedTensor, stored: TensorInfo, is_held: bool
    ) -> bool:
        local = strategies.local_of(live)
        if saved := described.composite:
            shard = strategies.shard_of(live)
            is_alike = (
                subclasses.is_subclass(shard)
                and subclasses.form_of(shard) == saved.form
            )
            if not (is_alike and isinstance(live, DTensor)):
                return is_alike and described.spread is None
            spread = strategies.dtensor_strategy().describe(
                live, described.name, self._context.job.layout
            )
            return spread == described.spread and self._context.stored.is_own(stored)
        dtype = DTYPE_NAMES.get(live.dtype, "")
        return (
            not subclasses.is_composite(local)
            and live.shape == stored.shape
            and (
                dtype == stored.dtype
                or (is_held and is_float(dtype) and is_float(stored.dtype))
            )
            and not (local.is_meta or local.is_conj() or local.is_neg())
            and (local.is_contiguous() or 0 not in local.stride())
        )

    def _elsewhere(self, names: list[str]) -> bool:
        """Whether one of ``names`` was another rank's, which no longer has it."""
        stored = self._context.stored
        names = [
            n for n in names if not self._context.same_ranks or stored.may_have_moved(n)
        ]
        return bool(names) and any(
            not self._saved.own(rank).keys().isdisjoint(names)
            for rank in range(self._saved.manifest.world_size)
        )

    def _name_of(self, path: Path) -> str:
        return printable("/".join((self.member.name, *map(str, path or ("value",)))))


def _is_for_dcp(obj: object) -> bool:
    """Whether it expects to be filled in place: it is, or calls, a part of DCP."""
    code = getattr(getattr(obj, "state_dict", None), "__code__", None)
    return _calls_dcp(code) or any(
        cls.__name__ == "Stateful" and cls.__module__.startswith("torch.distributed.")
        for cls in type(obj).__mro__
    )


def _calls_dcp(code: object) -> bool:
    return isinstance(code, CodeType) and (
        not _GETTERS.isdisjoint(code.co_names) or any(map(_calls_dcp, code.co_consts))
    )


def _is_positional(path: Path) -> bool:
    return any(isinstance(key, int) for key in path)
