"""Describes the model inside an object, such as a wrapper written for DCP."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

from torch import Tensor, nn

from asyncckpt import strategies
from asyncckpt.format.regions import whole
from asyncckpt.state.describe import describe
from asyncckpt.state.models import ModelView
from asyncckpt.strategies.layout import Param


def wrapped_models(
    name: str, modules: Sequence[nn.Module], known: Container[int]
) -> list[ModelView]:
    """Return the model among an object's ``modules``, or its stages.

    Those whose ids are ``known`` are left out. Nothing is placed: each ``Param`` has
    only its names, its shape and the live tensor.
    """
    roots = {id(root): root for root in map(strategies.unwrap, modules)}
    views = []
    inner: set[int] = set()
    for root in (root for key, root in roots.items() if key not in known):
        views.append(view := ModelView(name, root, 0))
        _list(root, f"{name}/", view, {}, inner)
    views = [view for view in views if view.weights and id(view.root) not in inner]
    # A frozen module of another class is a helper, such as a loss or an encoder.
    trained = {type(v.root) for v in views if not all(p.frozen for p in v.weights)}
    return [view for view in views if type(view.root) in trained] or views


def describe_wrapped(view: ModelView) -> dict[str, Any]:
    params, skip = view.weights + view.buffers, len(view.name) + 1
    wrapped = {
        "weights": [param.name[skip:] for param in view.weights],
        "buffers": [param.name[skip:] for param in view.buffers],
        "aliases": {name[skip:]: p.name[skip:] for p in params for name in p.aliases},
    }
    return describe(view.root, view.name, params) | {"wrapped": wrapped}


def _list(
    module: nn.Module,
    prefix: str,
    view: ModelView,
    seen: dict[int, Param],
    inner: set[int],
) -> None:
    """Add the module's tensors to ``view``, and the ids of its modules to ``inner``."""

    def add(key: str, tensor: Tensor, params: list[Param]) -> None:
        if (param := seen.get(id(tensor))) is None:
            shape = tuple(tensor.shape)
            param = seen[id(tensor)] = Param(shape, whole(()), None, tensor, tensor)
            param.frozen = not tensor.requires_grad
            params.append(param)
        param.also_called(prefix + key)

    for key, weight in module._parameters.items():
        if weight is not None:
            add(key, weight, view.weights)
    for key, buffer in module._buffers.items():
        if buffer is not None and key not in module._non_persistent_buffers_set:
            add(key, buffer, view.buffers)
    for key, child in module._modules.items():
        if child is not None:
            inner.add(id(child := strategies.unwrap(child)))
            _list(child, f"{prefix}{key}.", view, seen, inner)
