"""Decides which saved state_dict belongs to which live object, or that none can."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from functools import cached_property

from torch.optim import Optimizer

from asyncckpt.errors import format_truncated
from asyncckpt.load.sources.state_dicts import StateDict
from asyncckpt.state.held import Held
from asyncckpt.state.job import Job
from asyncckpt.state.launch import is_scheduler

# How many of some live keys a state_dict has.
Overlap = Callable[[StateDict, Collection[str]], int]
_OWNER = {"optimizer": "model", "scheduler": "optimizer"}


class AmbiguousError(Exception):
    """Several would fit. The message says how the program can decide."""


class Matching:
    def __init__(
        self,
        job: Job,
        asked: Collection[str],
        found: list[StateDict],
        overlap: Overlap,
        notes: list[str],
    ) -> None:
        self._job, self._asked, self._found, self._overlap = job, asked, found, overlap
        self._chosen: dict[tuple[str, str], StateDict] = {}  # by live name and kind
        self._notes = notes  # gets a line for each choice among equals

    def choose(
        self, name: str, kind: str, keys: Collection[str], part: int
    ) -> StateDict | None:
        """Go by its name, its ``keys`` and its owner. Only a list has an order."""
        pool, rivals = self._named(name, kind), list[str]()
        if not pool:
            others = [other for other in self._holders[kind] if other != name]
            theirs = {each for other in others for each in self._named(other, kind)}
            pool = [f for f in self._found if f.kind == kind and f not in theirs]
            rivals = [other for other in others if not self._named(other, kind)]
        overlaps = [self._overlap(each, keys) for each in pool]
        if best := max(overlaps, default=0):
            pool = [each for each, n in zip(pool, overlaps, strict=True) if n == best]
            rivals = [r for r in rivals if self._could_take(r, pool, best)]
        if len(kin := self._beside_owner(name, kind, pool)) == 1:
            pool, rivals = kin, []
        if not pool:
            return None
        chosen = pool[0]
        if rivals or len(pool) > 1:
            chosen = self._among_equals(name, kind, pool, rivals, part)
            self._notes.append(f"{name} was given the checkpoint's {chosen.name}.")
        self._chosen[name, kind] = chosen
        return chosen

    def _named(self, name: str, kind: str) -> list[StateDict]:
        alike = [each for each in self._found if each.kind == kind]
        exact = [each for each in alike if each.name == name]
        return exact or [
            each for each in alike if name in each.label or each.path == (name,)
        ]

    def _could_take(self, rival: str, pool: list[StateDict], best: int) -> bool:
        keys = self._keys.get(rival)
        return keys is None or any(self._overlap(each, keys) >= best for each in pool)

    def _beside_owner(
        self, name: str, kind: str, pool: list[StateDict]
    ) -> list[StateDict]:
        """Return those named after its model or optimizer, like ``actor_optim``."""
        owner = self._chosen.get((self._owners.get(name, ""), _OWNER.get(kind, "")))
        words = (
            _words(owner) - {*_OWNER, *_OWNER.values(), "opt", "optim"}
            if owner
            else None
        )
        return [each for each in pool if words and words <= _words(each)]

    def _among_equals(
        self, name: str, kind: str, pool: list[StateDict], rivals: list[str], part: int
    ) -> StateDict:
        in_order = [n for n in self._holders[kind] if n == name or n in rivals]
        is_list = len({each.path[:-1] for each in pool}) == 1 and all(
            re.fullmatch(rf"\d+|{kind}(_\d+)?", str(each.path[-1:] and each.path[-1]))
            for each in pool
        )
        parts = sum(each == name for each, _ in self._job.named_objects)
        if is_list and len(pool) == len(in_order) * parts:
            return pool[in_order.index(name) * parts + part]
        usual = [each for each in pool if each.name == kind]
        if not usual and "ema" not in name.lower():
            usual = [each for each in pool if "ema" not in _words(each)]
        if len(usual) == 1 and not rivals:
            return usual[0]
        names = format_truncated(each.name for each in pool)
        if rivals:
            raise AmbiguousError(
                f"{name} and {format_truncated(rivals)} could each take {names}. Give "
                "them the checkpoint's names, or load them one at a time with only="
            )
        raise AmbiguousError(
            f"{name} could be any of {names}. Give it one of those names"
        )

    @cached_property
    def _holders(self) -> dict[str, list[str]]:
        """By kind, the live components that are such an object, or wrap one."""
        job = self._job
        found = [(view.name, "model") for view in job.models]
        found += [(view.name, "optimizer") for view in job.optimizers]
        for member in job.objects:
            if member.kind != "object" or is_scheduler(member.obj):
                found.append((member.name, member.kind.replace("object", "scheduler")))
                continue
            held = Held(member.obj, job.layout)
            if held.modules and not isinstance(member.obj, Optimizer):
                found.append((member.name, "model"))
            if held.optimizers:
                found.append((member.name, "optimizer"))
        kinds = ("model", "optimizer", "scheduler", "scaler")
        asked = dict.fromkeys(pair for pair in found if pair[0] in self._asked)
        return {kind: [name for name, k in asked if k == kind] for kind in kinds}

    @cached_property
    def _keys(self) -> dict[str, set[str]]:
        names: dict[str, set[str]] = {}
        for view in self._job.models:
            params = (*view.weights, *view.buffers)
            found = (name for param in params for name in (param.name, *param.aliases))
            names.setdefault(view.name, set()).update(found)
        for optimizer in self._job.optimizers:
            found = (name for group in optimizer.group_names() for name in group)
            names.setdefault(optimizer.name, set()).update(found)
        return {n: {k.rpartition("/")[2] for k in keys} for n, keys in names.items()}

    @cached_property
    def _owners(self) -> dict[str, str]:
        """The one model that an optimizer updates, and a scheduler's optimizer."""
        job, owners = self._job, {}
        for view in job.optimizers:
            names = (name for group in view.group_names() for name in group)
            if len(models := {name.rpartition("/")[0] for name in names}) == 1:
                owners[view.name] = models.pop()
        for member in job.objects:
            if is_scheduler(member.obj) and (optimizer := job.optimizer_of(member.obj)):
                owners[member.name] = optimizer.name
        return owners


def _words(found: StateDict) -> set[str]:
    words = re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", str(found.label))
    return {word.lower() for word in words} - {"state", "dict"}
