"""The optimizer files of the ranks that share one module, and their checks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from heapq import nlargest
from math import prod
from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.dtypes import ITEMSIZE
from asyncckpt.load.sources.archives import Archive
from asyncckpt.load.sources.contents import CutTensor, WholeTensor
from asyncckpt.load.sources.deepspeed import experts, samples
from asyncckpt.load.sources.deepspeed.errors import refusal, two_saves
from asyncckpt.load.sources.deepspeed.listing import TagFiles
from asyncckpt.load.sources.deepspeed.model_file import ModelFile, compare, job_facts
from asyncckpt.load.sources.deepspeed.optimizer_file import (
    MASTER,
    OptimizerFile,
    is_vector,
    why_uncut,
)
from asyncckpt.load.sources.deepspeed.trained import check_shapes, key_of
from asyncckpt.load.sources.deepspeed.vectors import (
    RankFiles,
    VectorSlice,
    place_one_by_one,
    place_together,
)

_SAMPLED_WEIGHTS = 3


class Stage:
    """``module`` is the stage's state_dict, in the precision that the model ran in."""

    def __init__(
        self, listing: TagFiles, number: int, model: ModelFile, module: dict[str, Any]
    ) -> None:
        self._listing, self._number = listing, number
        self.model, self.module = model, module
        name = partial(listing.optimizer_name, number)
        self._files = RankFiles(listing, name, self._check)
        path = listing.files.path(name(0))
        self.first = first = OptimizerFile(self._files.archive(0).value, path, model)
        self.ranks = max(first.counts)
        self._check_model()
        self.facts = first.facts(listing.files.storage)
        self.places = [list(self._place(n)) for n in range(len(model.groups))]
        self._sizes = list(map(self._sizes_of, self.places))
        if not first.is_stage_3:
            self._check_module()

    def check_ends(self) -> None:
        """Make the checks that need only the listing and two of the ranks' files."""
        self._files[0]
        files, first = self._listing.files, self.first
        widths = [
            sum(
                ITEMSIZE[v.dtype] for v in (master, *state.values()) if _like(v, master)
            )
            for master, state in zip(first.masters, first.inner.states, strict=True)
        ]
        for rank in range(self.ranks):
            blob = files.blob(self._listing.optimizer_name(self._number, rank))
            least = sum(w * self._lengths(n, rank)[0] for n, w in enumerate(widths))
            if blob.size < least:
                raise DamagedCheckpointError(
                    f"{blob.file} is cut short, or of another save: it has "
                    f"{blob.size:,} bytes, and its tensors alone take {least:,}"
                )
        self._files[self.ranks - 1]

    def why_no_state(self) -> str | None:
        inner = self.first.inner
        ratio = self.model.setting("zero_optimization", "offload_optimizer", "ratio")
        has_stepped = self.model.global_steps > self.model.skipped_steps
        is_partial = isinstance(ratio, int | float) and ratio < 1 and has_stepped
        has_moments = any("exp_avg" in state for state in inner.states)
        if not all(inner.states) and (is_partial or has_moments):
            return (
                "DeepSpeed saved it for only some weights, as older versions do "
                "under partial offload"
            )
        lengths = [self._lengths(n, 0) for n in range(len(inner.states))]
        return why_uncut(inner.states, lengths, [each for each, _ in inner.groups])

    def tensor(self, place: VectorSlice, key: str = MASTER) -> CutTensor:
        dtype = self.first.vector(place.vector, key).dtype
        return self._files.cut(
            place, dtype, lambda file: file.vector(place.vector, key)
        )

    def state(self, place: VectorSlice) -> dict[str, Any]:
        return {
            key: self.tensor(place, key) if is_vector(value) else value
            for key, value in self.first.inner.states[place.vector].items()
        }

    def _check_model(self) -> None:
        model, first = self.model, self.first
        offload = model.setting("zero_optimization", "offload_optimizer", "device")
        if first.is_stage_3 and isinstance(offload, str) and offload == "nvme":
            raise refusal("its optimizer offloaded to NVMe")
        if model.setting("zero_optimization", "zenflow") is not None:
            raise refusal("ZenFlow")
        # Under MiCS, only the first of several equal sets of ranks saves.
        mics = model.setting("zero_optimization", "mics_shard_size")
        is_mics = first.is_stage_3 and not model.replicas % self.ranks
        if isinstance(model.saved.ds_config, dict):
            is_mics = type(mics) is int and mics == self.ranks
        compare(
            first.path,
            {
                "the number of ranks": model.replicas if is_mics else self.ranks,
                "whether it is of ZeRO-3": first.is_stage_3,
                "the number of groups": len(first.masters),
                **first.job,
            },
            model.path,
            {
                "the number of ranks": model.replicas,
                "whether it is of ZeRO-3": self._listing.is_stage_3,
                "the number of groups": len(model.groups),
                **job_facts(model.version, model.saved.ds_config),
            },
        )

    def _place(self, vector: int) -> Iterator[VectorSlice]:
        model, first = self.model, self.first
        shapes = {key_of(k, self.module): v for k, v in model.groups[vector].items()}
        if first.is_stage_3:
            yield from place_one_by_one(shapes, vector, range(self.ranks))
            return
        # DeepSpeed's param_slice_mappings are wrong under round_robin_gradients. The
        # order of param_shapes is right.
        paddings = [0] * len(shapes)
        if first.paddings:
            paddings = first.paddings[vector] if vector < len(first.paddings) else []
        if len(paddings) != len(shapes):
            raise two_saves(first.path, model.path, "they hold different weights")
        count = first.counts[vector]
        for names, ranks in experts.holders(
            shapes, count, self.ranks, model, self.module
        ):
            yield from place_together(names, paddings, vector, ranks)

    def _sizes_of(self, places: list[VectorSlice]) -> dict[range, tuple[int, int]]:
        """For each set of ranks, the length of a slice, and of all without padding."""
        if self.first.is_stage_3:
            length = sum(place.chunk for place in places)
            return {range(self.ranks): (length, length * self.ranks)}
        return {p.ranks: (p.chunk, p.offset + prod(p.shape)) for p in places}

    def _lengths(self, vector: int, rank: int) -> tuple[int, int]:
        """The length of a rank's slice, without and with its padding."""
        for ranks, (chunk, total) in self._sizes[vector].items():
            if rank in ranks:
                return min(max(total - ranks.index(rank) * chunk, 0), chunk), chunk
        return 0, 0

    def _check_module(self) -> None:
        """The saved weights are views of a flat vector, so their offsets are proof."""
        for places in self.places:
            check_shapes(self.module, {place.name: place.shape for place in places})
            starts = defaultdict(set)
            for place in places:
                low = self.module.get(place.name)
                if isinstance(low, WholeTensor) and 0 not in place.shape:
                    starts[low.blob].add(low.offset - place.offset)
            if any(len(each) > 1 for each in starts.values()):
                raise two_saves(
                    self.first.path,
                    self.model.path,
                    "they order the weights differently",
                )

    def _check(self, rank: int, archive: Archive, path: str) -> OptimizerFile:
        storage, first = self._listing.files.storage, self.first
        file = OptimizerFile(archive.value, path, self.model) if rank else first
        if rank:
            compare(path, file.facts(storage), first.path, self.facts)
        witness = first.path if rank else self.model.path
        if len(file.masters) != len(first.masters) or file.paddings != first.paddings:
            raise two_saves(path, witness, "they hold different weights")
        for number, state in enumerate(first.inner.states):
            least, most = self._lengths(number, rank)
            allowed = self._lengths(number, 0)
            moments = [
                k for k, v in state.items() if is_vector(v) and v.shape[0] in allowed
            ]
            for key in MASTER, *moments:
                found, dtype = file.vector(number, key), first.vector(number, key).dtype
                # Older versions take only the last rank's padding off.
                lengths = range(least, most + 1) if rank else (least, most)
                if not (
                    is_vector(found)
                    and found.dtype == dtype
                    and found.shape[0] in lengths
                ):
                    raise two_saves(path, witness, "they hold different weights")
        if not first.is_stage_3:
            self._check_samples(rank, file)
        return file

    def _check_samples(self, rank: int, file: OptimizerFile) -> None:
        """Compare the largest parts that a rank holds with the model's weights.

        Experts are compared apart, which also proves which rank has which of them.
        """
        held = defaultdict(list)
        for place in (place for places in self.places for place in places):
            low = self.module.get(place.name)
            if rank in place.ranks and isinstance(low, WholeTensor) and not low.strides:
                start, stop, at = place.held(place.ranks.index(rank))
                if start < stop:
                    master = file.masters[place.vector].between(at, at + stop - start)
                    held[place.ranks].append((low.between(start, stop), master))
        for pairs in held.values():
            largest = nlargest(_SAMPLED_WEIGHTS, pairs, key=lambda pair: pair[0].shape)
            if not samples.mostly_agree(self._listing.files.storage, largest):
                raise two_saves(file.path, self.model.path, samples.DISAGREEMENT)


def _like(value: Any, master: WholeTensor) -> bool:
    return is_vector(value) and value.shape[0] >= master.shape[0]
