"""Refuses an object whose ranks saved different parts of a model, in another split.

Such an object often loads with ``strict=False``, and would skip layers in silence.
"""

from __future__ import annotations

from typing import Any

from asyncckpt.errors import some
from asyncckpt.state import rng
from asyncckpt.state.guard import run_guarded
from asyncckpt.state.held import HeldWeights
from asyncckpt.state.packing import Packed
from asyncckpt.state.restore.context import Context, tensors_in


def fits_ranks(context: Context, name: str, obj: Any, packed: Packed) -> bool:
    """Whether the state for this rank has all that ``obj`` holds here."""
    manifest = context.saved.manifest
    given = {tensor.name for tensor in packed.tensors}
    stored = filter(None, map(context.find, given))
    differs = any(
        tensor.kind == "weight" and context.saved.is_bound_to_ranks(tensor)
        for tensor in stored
    )
    if differs and not context.same_ranks:
        context.refuse_recut(f"the weights in {name}")
        return False
    held = HeldWeights(obj)
    if not (given and (manifest.world_size > 1 or held.storages)):
        return True
    try:
        # Other ranks may not come here, so it must not wait for them.
        with rng.unchanged(context.job.device):
            live = tensors_in(run_guarded(obj.state_dict, (), collectives=False), name)
    except Exception:  # An object need not have any state before its first step.
        return True
    lacking = [key for key in live if key not in given]
    if not lacking:
        return True
    is_recut = differs or (held.storages and not context.same_ranks)
    if is_recut or _elsewhere(context, lacking):
        context.refuse_recut(some(lacking, 4))
        return False
    context.notes.append(
        f"The checkpoint has no {some(lacking, 4)}, so {name} was given its state "
        "without them."
    )
    return True


def _elsewhere(context: Context, names: list[str]) -> bool:
    """Whether another saved rank has one of ``names``."""
    saved = context.saved
    return any(
        not saved.own(rank).keys().isdisjoint(names)
        for rank in range(saved.manifest.world_size)
    )
