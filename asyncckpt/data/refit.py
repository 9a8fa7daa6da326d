"""Fits a saved position to a loader that cuts the data in another way."""

from __future__ import annotations

import torch

from asyncckpt import rng
from asyncckpt.data.schema import (
    NO_CARRYOVER,
    EpochStart,
    LoaderPosition,
    LoaderShape,
    Settings,
)
from asyncckpt.data.settings import SHUFFLER

_MAX_WORKERS = 1024  # a worker's seed is its loader's plus its number
SAME_SAMPLE = "goes on from the same sample."


def refit(
    place: LoaderPosition,
    new: LoaderShape,
    rank: int,
    *,
    has_shuffler: bool,
    replays: bool,
) -> tuple[LoaderPosition, list[str]]:
    """Return ``place`` for a loader of shape ``new``, and what the user should know.

    ``rank`` numbers the share of the data that this process reads. ``has_shuffler``
    says that the sampler is one that can be given a generator, and ``replays``
    that the loader's own state cannot be used within an epoch.
    """
    old, foreign = place["shape"], place["foreign"]
    notes = changes(old, new, begun=place["start"] is not None)
    place = {**place, "shape": new, "foreign": False}
    if place["start"] and (foreign or old != new):
        place["start"] = {**place["start"], "first": None}
    if not foreign and old == {**new, "samples": old["samples"]}:
        return place, notes

    start = place["start"]
    if start and has_shuffler and SHUFFLER not in start["settings"]:
        place["start"] = {**start, "settings": start["settings"] | _shuffler(start)}
    # A dispatcher's dataset is read by rank 0 alone, in any world size.
    keeps_state = (old["kind"], old["workers"]) == (new["kind"], new["workers"]) and (
        not foreign or (old["dispatched"] and new["dispatched"])
    )
    if not keeps_state:
        place["carry"] = {**NO_CARRYOVER, "seed": place["carry"]["seed"]}
    if foreign and not (old["dispatched"] and new["dispatched"]):
        notes += _drop_states(place)
    if foreign:
        _give_to_rank(place, rank)
    if place["taken"] == old["batches"]:
        place.update({"ended": place["taken"] > 0, "start": None, "mark": None})
    if place["ended"] or not place["taken"]:
        return place, notes

    mark = place["mark"]
    has_state = mark and mark["native"] is not None and not replays
    is_exact = bool(has_state and keeps_state and new["kind"] != "map")
    taken, note = recount(old, new, place["taken"], is_exact=is_exact)
    notes += note
    place["mark"] = {**mark, "rng": None, "settings": {}} if mark and is_exact else None
    place.update({"taken": taken, "recut": taken > 0})
    if not taken:
        place["start"] = None
    return place, notes


def recount(
    old: LoaderShape, new: LoaderShape, taken: int, *, is_exact: bool = False
) -> tuple[int, list[str]]:
    """Return how many batches of shape ``new`` hold the samples taken, and a note.

    If ``is_exact``, the loader's own state finds the sample, whatever the count.
    """
    before, after = _global_batches(old, new)
    taken, repeated = divmod(taken * before, after)
    if is_exact:
        taken, repeated = max(taken, 1), 0
    if before == after:
        return taken, []
    return taken, [
        f"The global batch was {before} at the save and is now {after}. The epoch "
        + (
            f"goes on after its batch {taken}: {repeated} samples are seen again."
            if repeated
            else SAME_SAMPLE
        )
    ]


def changes(old: LoaderShape, new: LoaderShape, *, begun: bool) -> list[str]:
    notes = []
    # Where ranks share out the data by themselves, the length follows the world size.
    own_shares = new["split"] is None and old["world"] != new["world"]
    if old["samples"] != new["samples"] and not own_shares:
        notes.append(
            f"The dataset's length was {old['samples']} at the save and is now "
            f"{new['samples']}. The count of samples carries over, but they may not "
            "be the same ones."
        )
    cuts = [(s["workers"], s["batch_size"], s["split"]) for s in (old, new)]
    interleaved = new["kind"] == "stream" and max(old["workers"], new["workers"]) > 1
    causes = {
        "The loader's sampler has changed": old["sampler"] != new["sampler"],
        "The dataset's workers take turns in another way": interleaved
        and cuts[0] != cuts[1],
        "The world size has changed, and neither accelerate nor a DistributedSampler "
        "shares out the data": own_shares and old["sampler"] == new["sampler"],
    }
    return notes + [
        f"{cause}, so some samples of this epoch may be repeated or missed."
        for cause, holds in causes.items()
        if holds and begun
    ]


def _global_batches(old: LoaderShape, new: LoaderShape) -> tuple[int, int]:
    """Return how many samples all ranks took in one step, then and now."""
    # A loader that no one split, and whose length is unchanged, is the same on all.
    replicated = new["samples"] is not None and old["samples"] == new["samples"]
    before, after = (
        shape["batch_size"] * (shape["split"] or (1 if replicated else shape["world"]))
        for shape in (old, new)
    )
    return before, after


def _drop_states(place: LoaderPosition) -> list[str]:
    """Drop rank 0's sampler and dataset states, which may hold its rank."""
    roles = list(place.pop("states", {}))
    if start := place["start"]:
        place["start"] = {**start, "states": {}}
    if not roles:
        return []
    return [
        f"The state of the loader's {' and '.join(roles)} does not carry over to "
        "another world size, so some samples of this epoch may be repeated or missed."
    ]


def _give_to_rank(place: LoaderPosition, rank: int) -> None:
    """Keep the order that all ranks share, but not rank 0's own random draws."""
    shape, start, carry = place["shape"], place["start"], place["carry"]
    shared = shape["split"] is not None
    if rank == 0 or (shared and shape["kind"] == "stream"):
        return  # every rank reads the same stream, or rank 0 reads it for all

    def common(settings: Settings) -> Settings:
        return {
            name: value
            for name, value in settings.items()
            if name.endswith((".epoch", ".iteration"))
            or (shared and name.startswith(("sampler", "loader.", "front.")))
        }

    def own(seed: int | None) -> int | None:
        return None if seed is None else (seed + rank * _MAX_WORKERS) % 2**63

    place["settings"] = common(place["settings"])
    place["carry"] = {**carry, "seed": own(carry["seed"])}
    place["start"] = None
    if start and shared:
        settings, seed = common(start["settings"]), own(start["seed"])
        place["start"] = {**start, "settings": settings, "seed": seed}


def _shuffler(start: EpochStart) -> Settings:
    """Return the generator that a sampler without one made for this epoch."""
    source = torch.Generator()
    rng.unpack(source, start["rng"]["torch"])
    first, second = (
        int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=source))
        for _ in range(2)
    )
    # The workers' seed is drawn first, unless they were running already.
    seed = second if first == start["seed"] else first
    return {SHUFFLER: rng.pack(torch.Generator().manual_seed(seed))}
