"""Reads a checkpoint without ZeRO. Its one file does not say which master is whose."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from math import prod
from typing import Any

from msgspec import Struct

from asyncckpt.errors import format_truncated
from asyncckpt.format.dtypes import is_float
from asyncckpt.load.sources.contents import WholeTensor
from asyncckpt.load.sources.deepspeed import samples
from asyncckpt.load.sources.deepspeed.errors import malformed, refusal
from asyncckpt.load.sources.deepspeed.listing import TagFiles
from asyncckpt.load.sources.deepspeed.model_file import ModelFile
from asyncckpt.load.sources.deepspeed.optimizer_file import Inner, is_vector, why_uncut
from asyncckpt.load.sources.deepspeed.trained import (
    Trained,
    by_name,
    key_of,
    loss_scale_of,
    with_masters,
)
from asyncckpt.load.sources.files import convert
from asyncckpt.storage import Storage

_SAMPLES = 256, 1 << 16  # elements: the second only for weights that start alike
_UNMATCHED = (
    "without ZeRO, DeepSpeed does not name its master weights, and they could not be "
    "matched to the model's by their values. The weights are the rounded ones"
)


class _Wrapper(Struct):
    optimizer_state_dict: Any = None
    fp32_groups: list[list[Any]] | None = None  # FP16_UnfusedOptimizer
    fp32_groups_flat: list[Any] | None = None  # FP16_Optimizer


def read_replicated(listing: TagFiles, models: list[ModelFile]) -> Trained:
    model, storage = models[0], listing.files.storage
    listing.expect(1, 0, model.path)
    trained, saved = Trained("ZeRO-0", model.module), model.saved.optimizer
    if saved is None:
        return trained
    wrapper = convert(saved, _Wrapper, model.path)
    if wrapper.fp32_groups is not None:
        _read_unfused(trained, storage, model, wrapper)
    elif wrapper.fp32_groups_flat is not None:
        _read_fused(trained, storage, model, wrapper)
    elif "param_groups" in saved and "state" in saved:
        trained.optimizer = saved
    else:
        raise refusal(f"an optimizer that asyncckpt does not know, in {model.path}")
    trained.loss_scale = loss_scale_of(saved)
    return trained


def _weights(model: ModelFile) -> dict[str, WholeTensor]:
    """The entries that may have a master, in order, each under its first name."""
    buffers = {key_of(name, model.module) for name in model.saved.buffer_names}
    names: dict[WholeTensor, str] = {}
    for name, low in model.module.items():
        if _is_float(low) and name not in buffers and prod(low.shape):
            names.setdefault(low, name)
    return {name: low for low, name in names.items()}


def _is_float(value: Any) -> bool:
    return isinstance(value, WholeTensor) and is_float(value.dtype)


def _read_fused(
    trained: Trained, storage: Storage, model: ModelFile, wrapper: _Wrapper
) -> None:
    """The weights of a group are views of one vector, which is laid out as theirs."""
    flats = wrapper.fp32_groups_flat or []
    if not all(map(is_vector, flats)):
        raise malformed(model.path, "its master weights are not flat tensors")
    inner = Inner(wrapper.optimizer_state_dict, len(flats), model.path)
    views: dict[Hashable, dict[str, WholeTensor]] = defaultdict(dict)
    for name, low in _weights(model).items():
        views[low.blob][name] = low
    members, vectors = {}, {}
    for lows in views.values():
        name, low = min(lows.items(), key=lambda pair: pair[1].offset)
        length = sum(prod(each.shape) for each in lows.values())
        if _tile(lows.values()):
            members[name], vectors[name] = lows, replace(low, shape=(length,))
    matched = _match(trained, storage, vectors, [flats], is_ordered=False)
    if matched is None:
        trained.lose_optimizer(_UNMATCHED)
        return
    lows_of = [members[name] for name in matched]
    masters, states = {}, {}
    for lows, flat, state in zip(lows_of, flats, inner.states, strict=True):
        for name, low in lows.items():
            masters[name] = _view(flat, low)
            states[name] = {
                key: _view(value, low) if _is_like(value, flat) else value
                for key, value in state.items()
            }
    trained.weights = with_masters(model.module, masters)
    options = [each for each, _ in inner.groups]
    if reason := why_uncut(inner.states, [flat.shape for flat in flats], options):
        trained.lose_optimizer(reason)
        return
    groups = [
        (each, [name for slot in slots for name in lows_of[slot]])
        for each, slots in inner.groups
    ]
    trained.optimizer = by_name(states, groups)


def _tile(lows: Iterable[WholeTensor]) -> bool:
    at = 0
    for low in sorted(lows, key=lambda low: low.offset):
        if low.offset != at or low.strides is not None:
            return False
        at += prod(low.shape)
    return True


def _is_like(value: Any, flat: WholeTensor) -> bool:
    return is_vector(value) and value.shape == flat.shape


def _view(flat: WholeTensor, low: WholeTensor) -> WholeTensor:
    part = flat.between(low.offset, low.offset + prod(low.shape))
    return replace(part, shape=low.shape)


def _read_unfused(
    trained: Trained, storage: Storage, model: ModelFile, wrapper: _Wrapper
) -> None:
    groups = wrapper.fp32_groups or []
    masters = [master for group in groups for master in group]
    if not all(map(_is_float, masters)):
        raise malformed(model.path, "its master weights are not tensors")
    inner = Inner(wrapper.optimizer_state_dict, len(masters), model.path)
    filled = [[each for each in group if prod(each.shape)] for group in groups]
    matched = _match(trained, storage, _weights(model), filled, is_ordered=True)
    if matched is None:
        trained.lose_optimizer(_UNMATCHED)
        return
    slots = (slot for slot, master in enumerate(masters) if prod(master.shape))
    names = dict(zip(slots, matched, strict=True))
    named = {name: masters[slot] for slot, name in names.items()}
    trained.weights = with_masters(model.module, named)
    trained.optimizer = by_name(
        {name: inner.states[slot] for slot, name in names.items()},
        [
            (options, [names[slot] for slot in members if slot in names])
            for options, members in inner.groups
        ],
    )


def _match(
    trained: Trained,
    storage: Storage,
    lows: dict[str, WholeTensor],
    groups: list[list[WholeTensor]],
    is_ordered: bool,
) -> list[str] | None:
    """Return the name of the weight that each master rounds to.

    Some may round alike, as do norms that have barely left 1. If ``is_ordered``, those
    are told apart by the model's order, provided that all others are in that order.
    """
    masters = [master for group in groups for master in group]
    choices = _choices(storage, lows, masters)
    names, is_clear = list(lows), all(len(each) == 1 for each in choices)
    found = [each[0] for each in choices] if is_clear else []
    for group in groups if is_ordered and not is_clear else ():
        own = choices[len(found) : len(found) + len(group)]
        earliest = _ascending(own)
        latest = _ascending([[-at for at in each] for each in reversed(own)])
        if earliest is None or latest != [-at for at in reversed(earliest)]:
            return None
        found += earliest
    if len(set(found)) != len(masters):
        return None
    if unclear := [names[at] for at, c in zip(found, choices, strict=True) if c[1:]]:
        trained.notes.append(
            "Without ZeRO, DeepSpeed does not name its master weights, and those of "
            f"{format_truncated(unclear, 4)} round to the same values. They were taken "
            "to be in the model's order, like the others."
        )
    return [names[at] for at in found]


def _choices(
    storage: Storage, lows: dict[str, WholeTensor], masters: list[WholeTensor]
) -> list[list[int]]:
    """For each master, the positions of the weights that start with its values."""
    weights = list(lows.values())
    dtypes = {low.dtype for low in weights}
    choices: list[list[int]] = [[] for _ in masters]
    slots, positions = list(range(len(masters))), list(range(len(weights)))
    for count in _SAMPLES:
        tensors = [weights[at] for at in positions] + [masters[slot] for slot in slots]
        values = samples.first_values(storage, tensors, count)
        alike = defaultdict(list)
        for at, each in zip(positions, values, strict=False):
            alike[_mark(weights[at], each, weights[at].dtype)].append(at)
        for slot, each in zip(slots, values[len(positions) :], strict=True):
            marks = (_mark(masters[slot], each, dtype) for dtype in dtypes)
            choices[slot] = [at for mark in marks for at in alike.get(mark, ())]
        slots = [slot for slot in slots if len(choices[slot]) > 1]
        positions = sorted({at for slot in slots for at in choices[slot]})
    return choices


def _mark(tensor: WholeTensor, values: samples.Values, dtype: str) -> Hashable:
    return tensor.shape, tensor.strides, dtype, samples.rounded(values, dtype)


def _ascending(choices: list[list[int]]) -> list[int] | None:
    """Take the least number from each list that is above the one taken before."""
    taken: list[int] = []
    for each in choices:
        above = [at for at in each if not taken or at > taken[-1]]
        if not above:
            return None
        taken.append(min(above))
    return taken
