"""Runs a model's own saving code, and keeps what that adds to weights and buffers."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor
from torch.nn.parameter import is_lazy

from asyncckpt import rng
from asyncckpt.log import logger
from asyncckpt.state.guard import Subtree, storage_id
from asyncckpt.state.job import Job
from asyncckpt.state.models import ModelView
from asyncckpt.state.own_code import CustomModule
from asyncckpt.strategies import local_of
from asyncckpt.strategies.layout import Layout
from asyncckpt.strategies.subclasses import is_composite, leaves_of


class Keys(Struct, omit_defaults=True):
    """How a module's ``state_dict`` lists the weights and buffers that we store."""

    renamed: dict[str, str] = {}  # the tensor's own key, by the key that it is under
    omitted: list[str] = []  # the own keys that do not appear
    metadata: dict[str, dict[str, Any]] = {}  # what hooks added to it, by prefix


@dataclass
class Extras:
    """What a model's own saving code gave, by the name of the module that wrote it."""

    entries: dict[str, dict[str, Any]] = field(default_factory=dict)
    keys: dict[str, Keys] = field(default_factory=dict)
    skipped: list[CustomModule] = field(default_factory=list)  # whose code would gather
    replaced_tensors: bool = False  # so the model has to be looked at again


def read_extras(view: ModelView, layout: Layout) -> Extras:
    extras, outer = Extras(), None
    for at, custom in enumerate(view.custom_modules):
        if outer and outer.contains(custom):
            continue
        if custom.edits_state:
            if _read_subtree(extras, custom, view.custom_modules[at:], layout):
                outer = custom
                continue
            extras.skipped.append(custom)
        if custom.adds_state:
            _read_module(extras, custom)
    return extras


def extras_now(job: Job, view: ModelView) -> Extras | None:
    """What a model's saving code gives, unless that needs a first step or a load."""
    if not view.custom_modules:
        return Extras()
    try:
        with rng.unchanged(job.device):
            return read_extras(view, job.layout)
    except Exception:
        return None


@cache
def warn_of_skipped_code(what: str) -> None:
    logger.warning(
        "%s has a state_dict override or hook that needs whole weights or other ranks, "
        "so it is left out of saves. Its weights, buffers and moments are saved. If it "
        "adds other state, move that to a buffer, get_extra_state or an object of its "
        "own.",
        what,
    )


def _read_module(extras: Extras, custom: CustomModule) -> None:
    module, state = custom.module, dict[str, Any]()
    before = _identities({**module._parameters, **module._buffers})
    module._save_to_state_dict(state, "", True)
    tensors = {**module._parameters, **module._buffers}
    extras.replaced_tensors |= _identities(tensors) != before
    hidden = module._non_persistent_buffers_set
    tensors = {k: t for k, t in tensors.items() if t is not None and k not in hidden}
    added, keys = _split(state, tensors)
    # An export has these under their new keys.
    added |= {key: state[key] for key in keys.renamed}
    keys.renamed = {}
    if added:
        extras.entries[custom.name] = added
    if custom.overrides("_save_to_state_dict"):
        extras.keys[custom.name] = keys


def _read_subtree(
    extras: Extras, custom: CustomModule, following: list[CustomModule], layout: Layout
) -> bool:
    """Call ``state_dict``. Returns False if a sharded module's cannot run."""
    subtree = Subtree(custom.module, layout)
    before = _identities(subtree.tensors)
    try:
        state = subtree.run(custom.module.state_dict, collectives=False)
    except Exception:  # It may also fail on the shape or absence of a sharded weight.
        if subtree.is_sharded:
            return False
        raise
    subtree = Subtree(custom.module, layout)
    extras.replaced_tensors |= _identities(subtree.tensors) != before
    added, keys = _split(state, subtree.tensors)
    for prefix, found in getattr(state, "_metadata", OrderedDict()).items():
        if more := {key: value for key, value in found.items() if key != "version"}:
            keys.metadata[prefix] = more
    extras.keys[custom.name] = keys
    # An entry is filed under the innermost module that writes any, so that it is found
    # whichever hooks the loading program has.
    writers = {
        inner.path.removeprefix(custom.path): inner.name
        for inner in following
        if custom.contains(inner) and (inner.adds_state or inner.edits_state)
    }
    for key, value in added.items():
        prefix = key
        while (prefix := prefix[: prefix.rfind(".", 0, -1) + 1]) not in writers:
            pass
        extras.entries.setdefault(writers[prefix], {})[key[len(prefix) :]] = value
    return True


def _split(
    state: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], Keys]:
    """Separate the entries that are none of ``tensors`` from those that are."""
    added, keys = {}, Keys(omitted=[key for key in tensors if key not in state])
    by_view = None
    for key, value in state.items():
        if key in tensors and _stands_for(value, tensors[key]):
            continue
        if by_view is None:
            by_view = {view_of(tensor): own for own, tensor in tensors.items()}
        if (view := view_of(value)) and view in by_view:
            keys.renamed[key] = by_view[view]
        else:
            added[key] = value
    return added, keys


def _stands_for(value: object, tensor: Tensor) -> bool:
    """Whether ``value`` is ``tensor``, or a copy of another type or device."""
    if value is tensor or ((view := view_of(value)) and view == view_of(tensor)):
        return True
    if not (view and isinstance(value, Tensor)) or is_lazy(tensor) or is_lazy(value):
        return False
    value, tensor = local_of(value), local_of(tensor).detach()
    if is_composite(value) or is_composite(tensor):
        return False
    return value.shape == tensor.shape and torch.equal(tensor.to(value), value)


def view_of(value: object) -> tuple[object, ...] | None:
    """Return a key that is equal for two views of the very same elements."""
    if not isinstance(value, Tensor):
        return None
    if is_lazy(value):
        return (id(value),)
    local = next(iter(leaves_of(local_of(value)).values()), value)
    if local.layout is not torch.strided or local.is_nested:
        return None
    place = storage_id(local), local.storage_offset()
    return *place, local.shape, local.stride(), local.dtype


def _identities(tensors: Mapping[str, Tensor | None]) -> list[object]:
    return [
        (key, id(tensor), is_lazy(tensor) or tensor.shape)
        for key, tensor in tensors.items()
        if tensor is not None
    ]
