"""Restores a job from another tool's checkpoint, or from a copy of one.

Each rank describes what it takes as a checkpoint of ours, and restores that as any
other. What no rank takes is found from their claims on the stored tensors.
"""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from functools import cache, cached_property

from msgspec.structs import replace

from asyncckpt.errors import format_truncated
from asyncckpt.format.manifest import Index, Saved
from asyncckpt.format.pieces import Component, ReadItem
from asyncckpt.format.renames import Renames
from asyncckpt.load.fitting.fit import (
    ConvertedRef,
    Fit,
    NumberRef,
    StoredRef,
    stored_names,
)
from asyncckpt.load.fitting.models import fit_model
from asyncckpt.load.fitting.objects import fit_object
from asyncckpt.load.fitting.optimizers import fit_optimizer
from asyncckpt.load.fitting.steps import read_items
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.imported import weights_of
from asyncckpt.state.job import Job
from asyncckpt.state.restore import Restoration
from asyncckpt.state.restore.models import UNEXPECTED
from asyncckpt.state.restore.stored import Claims

NO_POSITION = (
    "Another tool's checkpoint has no position for batches(), which starts at its "
    "first epoch. docs/migration.md shows how to go on from the right sample."
)


class ImportedRestoration(Restoration):
    def __init__(
        self,
        job: Job,
        source: CheckpointSource,
        only: Sequence[str] | None,
        strict: bool,
        renames: Renames,
    ) -> None:
        asked = [name for name in job.kinds if only is None or name in only]
        self._fit = fit = Fit(job, source, renames, asked)
        self._lacking: list[str] = []
        for model in (view for view in job.models if view.name in asked):
            fit_model(fit, model)
        for optimizer in (view for view in job.optimizers if view.name in asked):
            fit_optimizer(fit, optimizer)
        for member in (member for member in job.objects if member.name in asked):
            fit_object(fit, member)
        super().__init__(job, _as_ours(fit), only, strict, Renames())
        self._own_claims = self.claims
        used = {*stored_names(list(fit.listing.refs.values())), *fit.accounted}
        flags = bytes(tensor.name in used for tensor in source.manifest.tensors)
        self.claims = Claims(zlib.compress(flags), [], list(fit.taken))

    def plan(self, claims: Claims) -> None:
        fit, context = self._fit, self._context
        context.notes[:0] = dict.fromkeys(fit.notes)
        context.withheld |= fit.withheld
        for reason, misfits in fit.misfits.items():
            context.misfits[reason] += dict.fromkeys(misfits)
        context.misfits[UNEXPECTED] += self._unclaimed(claims)
        for reason in [
            reason for reason, found in context.misfits.items() if not found
        ]:
            del context.misfits[reason]
        super().plan(self._own_claims)
        unused = (each for each in fit.found if each.name not in claims.components)
        self._note_losses(
            [
                each.name  # A single number is in the metadata.
                for each in unused
                if each.kind != "counters" and getattr(each.value, "shape", True)
            ]
        )

    @cached_property
    def items(self) -> list[ReadItem]:
        """The read items, on the tensors that are stored."""
        found = []
        for item in self._context.items:
            source = self._fit.listing.refs[item.tensor.name]
            if isinstance(source, StoredRef):
                found.append(replace(item, tensor=source.tensor))
            elif isinstance(source, ConvertedRef):
                tensors = {key: each.tensor for key, each in source.sources.items()}
                found += read_items(source.step, tensors, item)
            else:
                assert isinstance(source, NumberRef)
                assert not item.live
                item.data.fill_(source.value)
        return found

    def _note_absence(self, name: str, kind: str) -> None:
        is_wanted = self._only is not None or (
            # With no weights for the job, this is the wrong checkpoint.
            kind == "model" or not self._fit.listing.components
        )
        if name in self._fit.refused:
            return
        if reason := self._fit.unreadable.get(kind):
            self._context.misfits["Saved, but cannot be read"].append(
                f"{name}: {reason}"
            )
        elif is_wanted:
            super()._note_absence(name, kind)
        else:
            self._lacking.append(name)

    def _unclaimed(self, claims: Claims) -> list[str]:
        """List what no rank took of the models and optimizers that were chosen."""
        fit, flags = self._fit, zlib.decompress(claims.listed)
        tensors = zip(fit.saved.manifest.tensors, flags, strict=True)
        left = {tensor.name for tensor, flag in tensors if not flag and tensor.nbytes}
        texts = []
        for found in (each for each in fit.found if each.name in claims.components):
            if found.kind == "model":
                texts += [
                    f"{found.name}/{key} {list(getattr(value, 'shape', ()))}"
                    for key, value in weights_of(found).items()
                    if not left.isdisjoint(stored_names(value))
                ]
            elif found.kind == "optimizer":
                texts += [
                    f"the state of {found.name} for {param}"
                    for param, state in fit.optimizer(found).state.items()
                    if any(
                        isinstance(each, StoredRef)
                        and each.shape
                        and each.tensor.name in left
                        for each in state.values()
                    )
                ]
        return texts

    def _note_losses(self, unused: list[str]) -> None:
        fit = self._fit
        if self._only is not None:
            return
        if self._lacking:
            self.notes.append(
                f"The checkpoint has no {format_truncated(self._lacking)}, so that "
                "starts as this program made it."
            )
        if unused:
            self.notes.append(
                f"The checkpoint's {format_truncated(unused)} was not restored: this "
                "job has no such object."
            )
        self.is_full &= not unused
        if not any(each.kind == "optimizer" for each in fit.taken.values()):
            return  # Weights alone begin a new run, which needs none of the rest.
        if not fit.saved.manifest.step:
            self.notes.append(
                "The checkpoint's step is 0, or else it records none. If the run had "
                "begun, count on from where you know that it was."
            )
        if fit.job.rng_name not in self._names:
            self.notes.append(
                "No RNG state was restored, so random draws such as dropout "
                "differ from the saved run's."
            )
        if not fit.job.positions.has_loader:  # or the program has gone there itself
            self.notes.append(NO_POSITION)


def _as_ours(fit: Fit) -> Saved:
    saved, listing, rng_name = fit.saved, fit.listing, fit.job.rng_name
    components, common = dict(listing.components), listing.values
    listed = saved.manifest.components.items()
    if generators := next((name for name, c in listed if c.kind == "rng"), None):
        components[rng_name] = Component("rng")

    @cache
    def index(rank: int) -> Index:
        own = generators and saved.index(rank).values.get(generators)
        return Index([], {}, [], common | ({rng_name: own} if own else {}))

    tensors = listing.tensors
    manifest = replace(
        saved.manifest,
        components=components,
        tensors=tensors,
        nbytes=max(saved.manifest.nbytes, sum(tensor.nbytes for tensor in tensors)),
    )
    return Saved(manifest, index)
