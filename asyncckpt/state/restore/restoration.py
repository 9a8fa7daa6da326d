"""Restores live objects in stages, of which only the last two change anything."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import torch

from asyncckpt.errors import (
    CheckpointError,
    MismatchError,
    UsageError,
    format_truncated,
)
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import ReadItem
from asyncckpt.format.renames import Renames, suggest_rule
from asyncckpt.state.extras import extras_now
from asyncckpt.state.held import memory_of
from asyncckpt.state.job import Job
from asyncckpt.state.models import ModelView
from asyncckpt.state.restore.composites import plan_composites
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.extras import plan_extras
from asyncckpt.state.restore.meaning import compare_trained, forms_by_rank
from asyncckpt.state.restore.models import MISSING, UNEXPECTED, plan_weights
from asyncckpt.state.restore.objects import (
    is_opaque,
    plan_data,
    plan_engine_counters,
    plan_object,
    plan_rng,
    plan_stateful,
)
from asyncckpt.state.restore.optimizers import plan_optimizer
from asyncckpt.state.restore.resize import plan_lazy_params
from asyncckpt.state.restore.stateful import StatefulLoad
from asyncckpt.state.restore.stored import Claims
from asyncckpt.state.sources import is_container

# These come and go with the strategy and the precision.
_OPTIONAL_KINDS = ("scaler", "counters", "data", "rng")
_LISTED_MISFITS = 40
_KEY = re.compile(r".*/([^/]*) \[[0-9, ]*\]")
_WRAPPER_HINT = " (wrap the module as it was at the save, or export the checkpoint)"


class Restoration:
    """Constructing it finds what this rank has a place for: its ``claims``.

    With those of all ranks, ``plan`` lists the read items. Then fill the items that are
    not live, ``prepare``, and vote. After that ``begin``, fill the live items, and
    ``finish``.
    """

    def __init__(
        self,
        job: Job,
        saved: Saved,
        only: Sequence[str] | None,
        strict: bool,
        renames: Renames,
    ) -> None:
        def is_asked(name: str) -> bool:
            return only is None or name in only

        self._extras = [
            extras_now(job, v) if is_asked(v.name) else None for v in job.models
        ]
        if any(extras and extras.replaced_tensors for extras in self._extras):
            job = job.again()
        job = _as_saved(job, saved)
        job.note_launch()
        self._only, kinds = only, saved.manifest.components
        self._stateful = {
            id(member): StatefulLoad(job, saved, member)
            for member in job.objects
            if is_opaque(member) and is_asked(member.name) and member.name in kinds
        }
        params = [name for p in job.params for name in (p.name, *p.aliases)]
        wanted = params + [
            n for load in self._stateful.values() for n in load.live_names
        ]
        self._context = context = Context(job, saved, renames, wanted, strict)
        self._steps: list[tuple[str, Step]] = []
        self._names = self._choose(only)
        self._has_weights = any(view.name in self._names for view in job.models)
        context.stored.claim(map(context.stored.origin, params))
        for load in self._stateful.values():
            if load.member.name in self._names:
                load.claim(context)
        self.claims = context.stored.claims(job.kinds)
        self.is_full = False

    def plan(self, claims: Claims) -> None:
        context, job, names = self._context, self._context.job, self._names
        context.stored.settle(claims)
        optimizers = [view for view in job.optimizers if view.name in names]
        if job.is_accumulating and optimizers:
            raise UsageError(
                "load was called in the middle of gradient accumulation, so the "
                "gradients so far would enter the next update. Finish the update "
                "first, or pass only=['model']."
            )
        for view, extras in zip(job.models, self._extras, strict=True):
            if view.name in names:
                # These come first, since they may resize or withhold weights.
                plan_composites(context, view, forms_by_rank(context, view))
                plan_extras(context, view, extras)
                if optimizers and not context.saved.manifest.is_imported:
                    compare_trained(context, view)
        for name in dict.fromkeys(view.name for view in optimizers):
            plan_lazy_params(context, name)
        kinds = job.kinds
        plan_weights(context, [n for n in names if kinds[n] in ("model", "optimizer")])
        for optimizer in optimizers:
            plan_optimizer(context, optimizer)
        shared = self._shared_memory()
        for member in (member for member in job.objects if member.name in names):
            if load := self._stateful.get(id(member)):
                plan_stateful(context, load, shared)
            else:
                plan_object(context, member)
        for name in (n for n in names if kinds[n] in ("model", "object")):
            if unclaimed := list(context.stored.unclaimed_copies(name)):
                context.misfits[UNEXPECTED] += unclaimed
        for name, plan in ((job.data_name, plan_data), (job.rng_name, plan_rng)):
            if name in names:
                plan(context, name)
        if self._only is None:
            plan_engine_counters(context)
        if self._only is None and context.same_layout and job.optimizers:
            context.notes += job.layout.inexact
        self._report(context.strict)
        left = [] if self._only else self._left_over(claims)
        # Only a job that takes all of a run's state may later delete its checkpoints.
        self.is_full = self._only is None and not left and not context.misfits

    @property
    def items(self) -> list[ReadItem]:
        return self._context.items

    @property
    def notes(self) -> list[str]:
        return self._context.notes

    @property
    def models(self) -> list[ModelView]:
        """Those that are loaded."""
        return [view for view in self._context.job.models if view.name in self._names]

    def add_step(self, name: str, step: Step) -> None:
        """Have ``finish`` run a further step for the named object."""
        self._context.preparations.append((name, lambda: step))

    def prepare(self) -> None:
        """Decode the saved values. The items that are not live must be filled."""
        if unequal := self._context.saved.manifest.unequal:
            self.notes.append(
                f"The ranks' copies of {format_truncated(unequal)} differed, and the "
                "checkpoint holds a part of each. Every rank now has that mix."
            )
        self._steps = [
            (name, prepare()) for name, prepare in self._context.preparations
        ]

    def begin(self) -> None:
        self._context.job.launch.is_over = True
        if self._has_weights:
            for step in self._context.job.layout.before_load:
                step()

    def finish(self) -> None:
        """Give each object its state. All ranks must call it: it may communicate."""
        with torch.no_grad():
            if self._has_weights:
                for refresh in self._context.job.layout.after_load:
                    refresh()
            for name, step in self._steps:
                try:
                    step()
                except Exception as error:
                    raise CheckpointError(
                        f"{name} raised {error!r} when it was given its saved state. "
                        "What comes before it has been restored already, so do not "
                        "train on. Mend it, or leave it out with only=[...]."
                    ) from error

    def _choose(self, only: Sequence[str] | None) -> list[str]:
        """The components to load: those asked for that the checkpoint has as well."""
        context, kinds = self._context, self._context.job.kinds
        if unknown := [name for name in only or () if name not in kinds]:
            raise UsageError(
                f"only= names {format_truncated(map(repr, unknown))}, but this job has "
                f"{format_truncated(map(repr, kinds), 30)}."
            )
        names = []
        for name, kind in kinds.items():
            saved = context.saved.manifest.components.get(name)
            if only is not None and name not in only:
                continue
            if saved and saved.kind == kind:
                names.append(name)
            elif kind in _OPTIONAL_KINDS:
                if kind == "scaler":
                    context.notes.append(
                        f"The saved run had no {name}, so it starts afresh."
                    )
            elif saved:
                context.misfits["Types differ"].append(
                    f"{name} is saved as {saved.kind!r}, but is {kind!r} here"
                    + (
                        _WRAPPER_HINT
                        if {saved.kind, kind} == {"model", "object"}
                        else ""
                    )
                )
            else:
                self._note_absence(name, kind)
        return names

    def _note_absence(self, name: str, kind: str) -> None:
        context, kinds = self._context, self._context.job.kinds
        stored = context.saved.manifest.components.items()
        spare = [n for n, c in stored if c.kind == kind and n not in kinds]
        hint = f" (it has {format_truncated(spare)})" if spare else ""
        context.misfits[MISSING].append(name + hint)

    def _shared_memory(self) -> set[int | None]:
        """Return the memory that an object's tensors share with any other object."""
        job = self._context.job
        used = [
            set(map(memory_of, load.live_tensors)) for load in self._stateful.values()
        ]
        if not any(used):
            return set()
        known = (*(param.data for param in job.params), *job.optimizer_state)
        used.append(set(map(memory_of, known)))
        counts = Counter(memory for of_object in used for memory in of_object)
        return {memory for memory, count in counts.items() if count > 1}

    def _left_over(self, claims: Claims) -> list[str]:
        context, stored = self._context, self._context.stored
        components, kinds = context.saved.manifest.components, context.job.kinds
        # Ranks may differ in their objects.
        had = () if stored.is_resplit else context.saved.index(stored.home).values
        absent = [
            name
            for name in components
            if name not in claims.components or (name in had and name not in kinds)
        ]
        if named := [name for name in absent if components[name].kind != "counters"]:
            context.notes.append(
                f"The checkpoint's {format_truncated(named)} was not restored: this "
                "job has no such object. To restore it, prepare or register it before "
                "load."
            )
        return [name for name in absent if components[name].kind not in _OPTIONAL_KINDS]

    def _hints(self) -> Iterator[str]:
        context, renames = self._context, self._context.stored.renames
        missing, unexpected = (
            # Each is listed as "<component>/<key> [<shape>]".
            [
                m[1]
                for text in context.misfits.get(why, ())
                if (m := _KEY.fullmatch(text))
            ]
            for why in (MISSING, UNEXPECTED)
        )
        if rule := suggest_rule(unexpected, missing):
            yield f"rename={dict([rule[:2]])!r} would match {rule[2]} of these names."
        for name in self._names:
            if copies := context.saved.manifest.components[name].copies:
                yield (
                    f"Ranks {format_truncated(copies)} held different weights of "
                    f"{name} under the same names. If they are stages, say which is "
                    f"which, as in rename={{'@{copies[0]}': '', "
                    f"'layers.0@{copies[1]}': 'layers.1'}}."
                )
            if any(rule.old.startswith(f"{name}/") for rule in renames.rules):
                yield f"The keys of rename begin after {name}/."

    def _report(self, strict: bool) -> None:
        context = self._context
        if strict and context.misfits:
            sections = "".join(
                f"\n{reason}:\n  " + format_truncated(names, _LISTED_MISFITS, "\n  ")
                for reason, names in context.misfits.items()
            )
            sections += "".join(f"\n{hint}" for hint in self._hints())
            raise MismatchError(
                f"The checkpoint of step {context.saved.manifest.step} does not fit "
                f"this job, so nothing was changed.{sections}\nPass strict=False to "
                "load what fits, or only=[...] to choose what to load."
            )
        for reason, names in context.misfits.items():
            context.notes.append(
                f"Not restored. {reason}: {format_truncated(names, _LISTED_MISFITS)}."
            )
        for cast, names in context.casts.items():
            context.notes.append(f"Rounded from {cast}: {format_truncated(names, 3)}.")


def _as_saved(job: Job, saved: Saved) -> Job:
    """Treat a container of optimizers as one optimizer, if 0.1.0 saved it that way."""
    names = [n for n, c in saved.manifest.components.items() if c.kind == "optimizer"]
    if not any(m.name in names and is_container(m.obj) for m in job.objects):
        return job
    job = job.again()  # An older checkpoint may have its turn with the job as it was.
    for member in [m for m in job.objects if m.name in names and is_container(m.obj)]:
        job.objects.remove(member)
        job.add_optimizer(member)
    return job
