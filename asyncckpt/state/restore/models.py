"""Plans the load of weights and buffers."""

from __future__ import annotations

from collections.abc import Collection

import torch

from asyncckpt.errors import MismatchError
from asyncckpt.format.dtypes import torch_dtype
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.strategies.layout import Param

MISSING = "Not in the checkpoint"
UNEXPECTED = "Only in the checkpoint"
APART = "Tied here, but apart in the checkpoint"


def plan_weights(context: Context, components: Collection[str]) -> None:
    """Plan the weights of ``components``, shared ones included."""
    job = context.job
    prefixes = tuple(f"{name}/" for name in components)
    buffers = {id(param) for view in job.models for param in view.buffers}
    for param in job.params:
        names = [n for n in (param.name, *param.aliases) if n.startswith(prefixes)]
        context.stored.claim(map(context.stored.origin, names))
        if names and param.stored_as is None and param.name not in context.withheld:
            _plan_param(context, param, names, id(param) not in buffers)
    stored = context.stored
    for name, tensor in stored.weights().items():
        if name.startswith(prefixes) and not stored.is_claimed(name):
            context.misfits[UNEXPECTED].append(f"{name} {list(tensor.shape)}")


def _plan_param(
    context: Context, param: Param, names: list[str], is_weight: bool
) -> None:
    found = {}
    for name in names:
        if stored := context.find(name):
            found[stored.name] = stored
        else:
            context.misfits[MISSING].append(f"{name} {list(param.shape)}")
    if len(found) > 1:
        # Stages store a tied weight once each, and DCP once for each of its names.
        manifest = context.saved.manifest
        may_repeat = manifest.has_stages or manifest.is_imported
        if not (may_repeat and plan_comparison(context, param, [*found.values()])):
            context.misfits[APART].append(" and ".join(found))
            return
        found = dict([next(iter(found.items()))])
    for stored in found.values():
        if (
            is_weight
            and stored.kind == "buffer"
            and context.saved.manifest.world_size > 1
        ):
            stored = _one_copy(context, param, stored)
        if context.fits(stored, param, names[0]) and context.castable(
            stored, param.data.dtype, names[0]
        ):
            context.items.append(ReadItem(stored, param.region, param.data, param.at))


def plan_comparison(context: Context, param: Param, copies: list[TensorInfo]) -> bool:
    """Have the stored copies of a tied weight compared. Return whether they can be."""
    if any(
        (t.shape, t.dtype) != (param.shape, copies[0].dtype)
        or context.stored.is_bound(t)
        for t in copies
    ):
        return False
    dtype, count = torch_dtype(copies[0].dtype), param.region.numel
    parts = [torch.empty(count, dtype=dtype, device="cpu") for _ in copies]
    for stored, data in zip(copies, parts, strict=True):
        context.items.append(ReadItem(stored, param.region, data, live=False))

    def prepare() -> Step:
        first, *others = (data.view(torch.uint8) for data in parts)
        if not all(torch.equal(first, other) for other in others):
            names = " and ".join(stored.name for stored in copies)
            what = f"{APART}, with unequal values: {names}."
            if context.strict:
                raise MismatchError(
                    f"{what} Nothing was changed. Untie them, or pass strict=False to "
                    "take one of them."
                )
            context.notes.append(f"{what} One of them was taken.")
        return lambda: None

    context.preparations.append((param.name, prepare))
    return True


def _one_copy(context: Context, param: Param, stored: TensorInfo) -> TensorInfo:
    """Choose among the copies of a weight that each rank's forward pass had changed."""
    is_whole = param.rule is None or context.job.layout.is_replicated(param.rule)
    if is_whole and (context.stored.is_own(stored)):
        param.rule = None  # Its optimizer state is each rank's own too.
        return stored
    if context.saved.is_shared(stored):
        return stored
    first = context.saved.tensors.get(stored.name, stored)
    context.notes.append(
        f"Each saved rank had changed its own copy of {param.name}. This is rank "
        f"{first.home}'s."
    )
    return first
