"""Tells whether the files in a folder are from one save, by their counts."""

from __future__ import annotations

from typing import Any

from asyncckpt.errors import DamagedCheckpointError
from asyncckpt.format.regions import whole
from asyncckpt.load.sources.accelerate.listing import TRAINER_STATE, AccelerateFiles
from asyncckpt.load.sources.archives import scalar
from asyncckpt.load.sources.contents import Contents, CutTensor
from asyncckpt.load.sources.state_dicts import OptimizerState, parse_optimizer
from asyncckpt.storage import Storage


def compare_counts(listing: AccelerateFiles, contents: Contents) -> list[str]:
    """Raise if they prove two saves. Return a note if they only suggest that.

    Trainer steps its optimizer and its scheduler together, but a subclass may not.
    """
    if not (listing.optimizers and len(listing.schedulers) == 1):
        return []
    files, scheduler = listing.files, contents.state["scheduler"]
    name = files.path(listing.optimizers[0])
    optimizer = parse_optimizer(contents.state["optimizer"], name)
    if (updates := _updates(files.storage, optimizer)) is None:
        return []
    rates = [group.options.get("lr") for group in optimizer.groups]
    count, set_rates = scheduler.get("last_epoch"), scheduler.get("_last_lr")
    is_comparable = type(count) is int and _are_rates(rates) and _are_rates(set_rates)
    paces = (1,) if listing.is_trainer else (1, contents.world_size)
    differ = is_comparable and rates != set_rates
    differ = differ and all(count != updates * pace for pace in paces)
    if not listing.is_trainer:  # A loop may step its scheduler by epoch, and set rates.
        note = (
            f"{listing.optimizers[0]} and {listing.schedulers[0]} differ in their step "
            "and their learning rate. They may be from two different saves."
        )
        return [note] if differ and len(listing.optimizers) == 1 else []
    if differ:
        raise DamagedCheckpointError(
            f"{name} and {files.path(listing.schedulers[0])} are from two different "
            f"saves: they are at steps {updates:.0f} and {count}, and at different "
            "learning rates"
        )
    step = contents.step or 0
    if updates == step or (listing.scalers and updates < step):  # A scaler skips some.
        return []
    return [
        f"{listing.optimizers[0]} is at step {updates:.0f} and {TRAINER_STATE} at step "
        f"{step}. They may be from two different saves."
    ]


def _are_rates(values: Any) -> bool:
    return type(values) is list and all(type(v) in (int, float) for v in values)


def _updates(storage: Storage, optimizer: OptimizerState) -> int | float | None:
    """Look at the first and the last weight: either may miss some updates."""
    counters = [state["step"] for state in optimizer.state.values() if "step" in state]
    counts = []
    for counter in (*counters[:1], *counters[-1:]):
        if isinstance(counter, CutTensor) and not counter.shape:
            counter = next(iter(counter.parts(whole(())))).locate()
        counts.append(scalar(storage, counter))
    return max((n for n in counts if type(n) in (int, float)), default=None)
