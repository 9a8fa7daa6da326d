"""Lists a model's weights and buffers, under names that are the same in any wrapper."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy

from asyncckpt import strategies
from asyncckpt.format import hashes
from asyncckpt.format.rules import Rule
from asyncckpt.state import adapters, own_code
from asyncckpt.state.own_code import CustomModule
from asyncckpt.strategies import subclasses
from asyncckpt.strategies.base import Scope, Wrapper
from asyncckpt.strategies.layout import (
    Layout,
    Param,
    check_plain,
    is_plain,
    whole_param,
)

# A module with none of these attributes needs no closer look.
_UNUSUAL = frozenset((*own_code.METHODS, *adapters.MARKS, "max_norm"))
_WRAPPER = "<wrapper>."  # ends the name of a wrapper that has code of its own
_NONE: dict[str, Any] = {}


@dataclass
class ModelView:
    name: str
    root: nn.Module  # with its wrappers off
    part: int  # its place in the list that has this name
    weights: list[Param] = field(default_factory=list)  # a tied one appears once
    buffers: list[Param] = field(default_factory=list)
    # Modules with saving or loading code of their own, each before those inside it.
    custom_modules: list[CustomModule] = field(default_factory=list)
    # Wrappers with such code, which cannot run because their state_dict gathers.
    blocked: list[CustomModule] = field(default_factory=list)
    # The weights and buffers that are subclasses or sparse. Their leaves are above.
    composites: list[Param] = field(default_factory=list)
    wrapped: list[Param] = field(default_factory=list)  # in a subclass, and no more
    adapters: dict[str, nn.Module] = field(default_factory=dict)  # by prefix


def view_model(
    name: str, module: nn.Module, layout: Layout, part: int = 0
) -> ModelView:
    layout.models.append(module)
    view = ModelView(name, strategies.unwrap(module), part)
    _Walk(view, len(name) + 1, layout).visit(module, f"{name}/", Scope(layout.unproven))
    if view.root is module:
        strategies.of(module).check_root(module, name, view.weights)
    return view


def place(tensor: Tensor, name: str, rule: Rule | None, layout: Layout) -> Param:
    """Place a tensor that no wrapper has placed. ``rule`` applies to a plain one."""
    strategy = strategies.of(tensor)
    if strategy is strategies.PLAIN and is_plain(tensor):
        return whole_param(tensor, rule)
    param = strategy.place(tensor, name, layout)
    if param is None and is_lazy(tensor):  # A load can give it its shape.
        layout.lazy.append(name)
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return replace(whole_param(empty, rule), live=tensor)
    is_whole = param is None
    if is_whole and tensor.is_nested:
        check_plain(tensor, name)  # which says why, before its shape is asked for
    if param is None:
        param = whole_param(tensor, rule)
        param.data = subclasses.unwrapped(tensor)
    if subclasses.is_composite(param.data):
        # A shard's blocks and scales fit only that shard. DDP averages no sparse one.
        rule = (
            rule if is_whole and subclasses.is_subclass(param.data) else layout.unproven
        )
        param.leaves = {}
        for path, leaf in subclasses.leaves_of(param.data).items():
            check_plain(leaf, name + path)
            param.leaves[path] = replace(whole_param(leaf, rule), inner=True)
    elif is_whole:
        check_plain(param.data, name)
    return param


@strategies.cached_by_class
def _class_has_code(cls: type[nn.Module]) -> bool:
    wrapper = strategies.wrapper_of(cls)
    return own_code.class_has_code(cls, wrapper.base if wrapper else nn.Module)


@strategies.cached_by_class
def _is_ordinary(cls: type[nn.Module]) -> bool:
    is_special = strategies.wrapper_of(cls) or _class_has_code(cls)
    return not is_special and strategies.of_class(cls) is strategies.PLAIN


class _Walk:
    """Visits every module. This is part of each save's stall, so it makes few calls."""

    def __init__(self, view: ModelView, skip: int, layout: Layout) -> None:
        self.view, self._skip, self._layout = view, skip, layout
        self._by_memory: dict[int, Param] = {}
        # Some wrappers show in the keys of a state_dict, but not in our names. In such
        # a key, this many characters of our prefix are replaced by this text.
        self._path = skip, ""

    def visit(self, module: Any, prefix: str, scope: Scope) -> None:
        layout, path = self._layout, self._path
        volatile = False
        if (
            not _is_ordinary(type(module))
            or module._state_dict_hooks
            or module._state_dict_pre_hooks
            or module._load_state_dict_pre_hooks
            or module._load_state_dict_post_hooks
            or not module.__dict__.keys().isdisjoint(_UNUSUAL)
        ):
            module, scope = self._enter(module, prefix, scope)
            volatile = module.__dict__.get("max_norm") is not None
            if not module.__dict__.keys().isdisjoint(adapters.MARKS):
                self.view.adapters[prefix[self._skip :]] = module
        displaced = renamed = _NONE
        if layout.displaced or layout.renamed:
            displaced = layout.displaced.get(id(module), _NONE)
            renamed = layout.renamed.get(id(module), _NONE)
            for key, param in displaced.items():
                self._name(param, prefix + key, volatile)
        for key, tensor in module._parameters.items():
            if tensor is None or key in displaced:
                continue
            found, name = layout.params.get(id(tensor)), prefix + renamed.get(key, key)
            if found is None:
                if id(tensor) in layout.holders:  # FSDP1's flat parameter
                    continue
                found = self._place_weight(tensor, name, scope)
            self._name(found, name, volatile)
        for key, tensor in module._buffers.items():
            if tensor is not None and key not in module._non_persistent_buffers_set:
                self._add_buffer(tensor, prefix + renamed.get(key, key))
        for key, child in module._modules.items():
            if child is None:
                continue
            if key in renamed:
                inner, outer = f"{prefix}{renamed[key]}.", self._path
                self._path = len(inner), f"{self._path_of(prefix)}{key}."
                self.visit(child, inner, scope)
                self._path = outer
            else:
                self.visit(child, f"{prefix}{key}.", scope)
        self._path = path

    def _enter(self, module: Any, prefix: str, scope: Scope) -> tuple[Any, Scope]:
        """Take the wrappers off ``module``, and record its own code and theirs."""
        while True:
            cls = type(module)
            scope = strategies.of_class(cls).enter(module, self._layout, scope)
            wrapper = strategies.wrapper_of(cls)
            if _class_has_code(cls) or own_code.instance_has_code(module):
                self._add_custom(module, prefix, wrapper)
            if wrapper is None:
                return module, scope
            if wrapper.in_keys:
                self._path = len(prefix), f"{self._path_of(prefix)}{wrapper.attribute}."
            module = getattr(module, wrapper.attribute)

    def _add_custom(self, module: Any, prefix: str, wrapper: Wrapper | None) -> None:
        name, path = prefix[self._skip :], self._path_of(prefix)
        if wrapper is None:
            self.view.custom_modules.append(CustomModule(module, name, path, not name))
            return
        custom = CustomModule(module, name + _WRAPPER, path, not name, wrapper.base)
        view = self.view
        (view.blocked if wrapper.gathers else view.custom_modules).append(custom)

    def _path_of(self, prefix: str) -> str:
        length, path = self._path
        return path + prefix[length:]

    def _place_weight(self, tensor: Tensor, name: str, scope: Scope) -> Param:
        if tensor.__dict__:
            strategies.of(tensor).check_weight(tensor, name, scope)
        layout, identity = self._layout, id(tensor)
        is_covered = not scope.only or identity in scope.only
        rule = scope.rule if is_covered else layout.unproven
        param = layout.params[identity] = place(tensor, name, rule, layout)
        if param.data is tensor and param.region.stop and param.leaves is None:
            first = self._by_memory.setdefault(tensor.data_ptr(), param)
            if first is not param and _same_view(first, param):
                param.stored_as = first
        return param

    def _name(self, param: Param, name: str, volatile: bool) -> None:
        if not param.name:
            param.frozen = not param.live.requires_grad
        self._list(param, name, self.view.weights)
        if param.stored_as:
            param.stored_as.also_called(name)
        if volatile:
            (param.stored_as or param).volatile = True

    def _add_buffer(self, tensor: Tensor, name: str) -> None:
        layout = self._layout
        param = layout.params.get(id(tensor))
        if param is None:
            param = layout.params[id(tensor)] = place(
                tensor, name, layout.unproven, layout
            )
        self._list(param, name, self.view.buffers)
        param.volatile = True

    def _list(self, param: Param, name: str, params: list[Param]) -> None:
        if param.leaves is not None:
            for path, leaf in param.leaves.items():
                leaf.frozen = param.frozen
                self._list(leaf, name + path, params)
            params = self.view.composites
        if param.name:
            param.also_called(name)
            return
        param.name = name
        params.append(param)
        if (
            param.data is not param.live
            and param.leaves is None
            and subclasses.is_subclass(strategies.shard_of(param.live))
        ):
            self.view.wrapped.append(param)


def digest_of_names(view: ModelView) -> str:
    """Return a text that is equal for two parts with the same weights."""
    return hashes.digest(
        "\0".join(p.name for p in view.weights).encode(errors="replace")
    )[:8]


def form_of(param: Param) -> str:
    """Return what gives the stored parts of a subclass or sparse tensor a meaning."""
    form = subclasses.form_of(strategies.shard_of(param.live)) if param.leaves else ""
    if form and isinstance(param.live, DTensor) and param.region.size != param.shape:
        form += f" at {list(param.region.offset)} in {list(param.shape)}"
    return form


def _same_view(one: Param, other: Param) -> bool:
    a, b = one.data, other.data
    return one.rule == other.rule and all(
        (
            a.shape == b.shape,
            a.stride() == b.stride(),
            a.dtype == b.dtype,
            a.device == b.device,
        )
    )
