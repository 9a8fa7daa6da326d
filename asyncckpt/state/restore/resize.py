"""Finds the tensors to which a module's own loading code gives their saved shape.

Lazy layers and quantisation observers do that. Whether a module will is found out on a
copy of it, so that a real mismatch is still refused before anything has changed.
"""

from __future__ import annotations

import copy
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from asyncckpt import rng
from asyncckpt.format.dtypes import is_float, torch_dtype
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.state.guard import Subtree
from asyncckpt.state.models import ModelView
from asyncckpt.state.own_code import CustomModule
from asyncckpt.state.restore.context import Context
from asyncckpt.state.restore.own_code import SavedModel, call_load, state_for
from asyncckpt.strategies.layout import DTYPE_NAMES, Param, whole_param

_COPIED_ELEMENTS = 1 << 20  # Larger tensors are on the meta device in the copy.


def plan_resizes(
    context: Context, view: ModelView, saved: SavedModel
) -> dict[str, Tensor]:
    """Give such tensors fresh memory to load into, and return it by key."""
    name, layout, state = view.name, context.job.layout, context.stored
    absent = {
        live: stored
        for own, stored in state.weights().items()
        if own.startswith(f"{name}/")
        and not state.is_claimed(own)
        and (live := state.live_name(own, state.home))
    }
    resized: dict[str, Tensor] = {}
    # An inner module gets its own turn, since an outer one may fail on the copy.
    for reader in (custom for custom in view.custom_modules if custom.reads_state):
        subtree = Subtree(reader.module, layout)
        if subtree.is_sharded or reader.base is not nn.Module:
            continue
        start = f"{name}/{reader.name}"
        params = {k: layout.params.get(id(t)) for k, t in subtree.tensors.items()}
        differing = {
            own.removeprefix(start): stored
            for own, stored in absent.items()
            if own.startswith(start)
        } | {
            key: stored
            for key, param in params.items()
            if param
            and (stored := context.find(param.name))
            and _differs(param, stored)
        }
        differing = {
            k: t for k, t in differing.items() if reader.path + k not in resized
        }
        if not differing:
            continue
        adapted = _trial(context, view, reader, subtree, saved, differing)
        for key, like in adapted.items():
            data = resized[reader.path + key] = torch.empty_like(like)
            if param := params.get(key):
                resized[reader.path + key] = _redirect(context, param, data)
            else:
                param = whole_param(data, None)
                param.name = start + key
                view.buffers.append(param)
    return resized


def plan_lazy_params(context: Context, optimizer: str) -> None:
    """Give the saved shape to an optimizer's lazy weights that are in no model."""
    filled = []
    for param in context.job.foreign[optimizer]:
        if is_lazy(live := param.live) and (stored := context.find(param.name)):
            data = torch.empty(stored.shape, dtype=live.dtype, device=live.device)
            filled.append((live, _redirect(context, param, data)))
    context.preparations.append((optimizer, lambda: partial(_materialize, filled)))


def _materialize(filled: list[tuple[Any, Tensor]]) -> None:
    for live, data in filled:
        live.materialize(data.shape)
        live.copy_(data)


def _differs(param: Param, stored: TensorInfo) -> bool:
    live = DTYPE_NAMES[param.data.dtype]
    castable = live == stored.dtype or (is_float(live) and is_float(stored.dtype))
    has_master = param.data is not param.live and not is_lazy(param.live)
    return not has_master and (
        is_lazy(param.live) or param.shape != stored.shape or not castable
    )


def _redirect(context: Context, param: Param, data: Tensor) -> Tensor:
    """Have ``param`` and its optimizer state planned in the shape of ``data``."""
    for view in context.job.optimizers:
        for holder in view.holders:
            if holder.like is param.data:
                holder.like = data
    param.shape = tuple(data.shape)
    param.region, param.data, param.stored_as = whole(param.shape), data, None
    return data


def _trial(
    context: Context,
    view: ModelView,
    reader: CustomModule,
    subtree: Subtree,
    saved: SavedModel,
    differing: dict[str, TensorInfo],
) -> dict[str, Tensor]:
    """Load zeros into a copy. Returns its tensors that took the saved shape."""
    if any(s.nbytes > context.saved.manifest.nbytes for s in differing.values()):
        return {}
    layout = context.job.layout
    present = {k: t for k, t in subtree.tensors.items() if not is_lazy(t)}
    tensors = {key: zeros(t.shape, t.dtype) for key, t in present.items()} | {
        key: zeros(stored.shape, torch_dtype(stored.dtype))
        for key, stored in differing.items()
    }
    stand_ins: dict[int, Any] = {
        id(tensor): _on_meta(tensor)
        for key, tensor in present.items()
        if tensor.numel() > _COPIED_ELEMENTS and key not in differing
    }
    stand_ins |= _uncopyable(subtree)
    found = {}
    with (
        suppress(Exception),  # A module that cannot be copied is not known to adapt.
        rng.unchanged(context.job.device),
        warnings.catch_warnings(action="ignore"),
    ):
        module = copy.deepcopy(reader.module, stand_ins)
        with suppress(Exception), torch.no_grad():  # Zeros may not suit all its code.
            call_load(reader, module, state_for(reader, view, subtree, tensors, saved))
        found = Subtree(module, layout).tensors
    return {
        key: tensor.detach()
        for key, stored in differing.items()
        if (tensor := found.get(key)) is not None
        and not is_lazy(tensor)
        and tensor.shape == stored.shape
    }


def _uncopyable(subtree: Subtree) -> dict[int, Tensor]:
    """By id, copies of lazy tensors and of results such as a pruned weight."""
    held: list[Any] = [*subtree.tensors.values()]
    held += (value for m in subtree.modules.values() for value in vars(m).values())
    lazy: list[Any] = list(filter(is_lazy, held))
    return {id(t): type(t)(t.requires_grad, t.device, t.dtype) for t in lazy} | {
        id(t): t.detach() for t in held if type(t) is Tensor and t.grad_fn
    }


def zeros(shape: Any, dtype: torch.dtype) -> Tensor:
    """Zeros that take no memory, unless they are few."""
    few = torch.Size(shape).numel() <= _COPIED_ELEMENTS
    return torch.zeros(shape if few else (), dtype=dtype, device="cpu").expand(shape)


def _on_meta(tensor: Tensor) -> Tensor:
    empty = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return nn.Parameter(empty, False) if isinstance(tensor, nn.Parameter) else empty
