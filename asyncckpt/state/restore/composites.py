"""Plans the load of tensor subclasses and sparse tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec import UNSET
from torch import Tensor

from asyncckpt import strategies
from asyncckpt.errors import DamagedCheckpointError, MismatchError
from asyncckpt.format import values
from asyncckpt.state.models import ModelView, form_of
from asyncckpt.state.packing import Composite
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.strategies import subclasses
from asyncckpt.strategies.layout import Param

OTHER_FORM = "Stored in another form"


def plan_composites(
    context: Context, view: ModelView, forms_of: Callable[[int], dict[str, str]]
) -> None:
    """Compare a model's subclasses with the saved ones, and plan its sparse tensors.

    ``forms_of`` gives a saved rank's forms by name. The parts of a subclass are filled
    in place, like any weight.
    """
    for param in view.composites:
        assert param.leaves
        leaves = list(param.leaves.values())
        stored, origin = (
            context.find(leaves[0].name),
            context.stored.origin(leaves[0].name),
        )
        if not (stored and origin):
            continue
        name = origin.name.removesuffix(leaves[0].name.removeprefix(param.name))
        saved = forms_of(context.holder_of(stored)).get(name, "")
        if saved != (live := form_of(param)):
            context.misfits[OTHER_FORM].append(
                f"{param.name} is {saved} in the checkpoint, {live} here"
            )
            context.withheld.update(leaf.name for leaf in leaves)
        elif subclasses.kind_of(param.data) in subclasses.SPARSE:
            _plan_sparse(context, param)
    if wrappers := [strategies.shard_of(param.live) for param in view.wrapped]:
        context.preparations.append(
            (view.name, lambda: partial(drop_derived, wrappers))
        )


def drop_derived(wrappers: list[Tensor]) -> None:
    for wrapper in wrappers:
        subclasses.drop_derived(wrapper)


def _plan_sparse(context: Context, param: Param) -> None:
    """Read its parts into new memory, since their lengths change with its values."""
    assert param.leaves
    parts = {}
    for path, leaf in param.leaves.items():
        context.withheld.add(leaf.name)
        if (stored := context.find(leaf.name)) is None:
            raise DamagedCheckpointError(f"it lacks {leaf.name}")
        if context.stored.is_bound(stored) and not context.stored.is_own(stored):
            context.refuse_recut(leaf.name)
        elif path != "/values" or context.castable(stored, leaf.data.dtype, leaf.name):
            parts[path[1:]] = context.fresh(stored, leaf.data.device)

    def prepare() -> Step:
        tensor = _sparse(subclasses.kind_of(param.data), parts, param.shape, param.name)
        return partial(subclasses.copy_sparse, param.data, tensor)

    if len(parts) == len(param.leaves):
        context.preparations.append((param.name, prepare))


def builder(
    context: Context, saved: Composite, name: str, template: Tensor | None
) -> Callable[[dict[str, Tensor]], Tensor] | None:
    """Return what makes the tensor from its filled parts, or None if nothing can."""
    if saved.kind in subclasses.SPARSE:
        return lambda parts: _sparse(saved.kind, parts, saved.shape, name)
    alike = [
        t
        for t in _live_subclasses(context, template)
        if subclasses.kind_of(t) == saved.kind
    ]
    cls: Any = type(alike[0]) if alike else subclasses.known_class(saved.kind)
    same = next((t for t in alike if subclasses.form_of(t) == saved.form), None)
    if cls is None or (same is None and saved.settings is UNSET):
        context.misfits[OTHER_FORM].append(
            f"{name} is {saved.form} in the checkpoint, and this job has no such "
            "tensor to take the class from. Create that state before load"
        )
        return None
    settings = (
        values.decode(saved.settings) if same is None else subclasses.settings_of(same)
    )
    shape = torch.Size(saved.shape)

    def build(parts: dict[str, Tensor]) -> Tensor:
        try:
            built: Tensor = cls.__tensor_unflatten__(
                parts, settings, shape, saved.stride
            )
        except (TypeError, ValueError, KeyError, AssertionError) as error:
            raise MismatchError(
                f"{name} is {saved.form} in the checkpoint, and this job's "
                f"{cls.__name__} does not take that: {error!r}. Install the version of "
                "its library that saved it, or leave that state out with only=[...]."
            ) from None
        return built

    return build


def _live_subclasses(context: Context, template: Tensor | None) -> Iterator[Tensor]:
    """Yield the live tensors that may lend their class, the likeliest first."""
    waiting = [] if template is None else [template]
    if template is None or not subclasses.is_subclass(strategies.shard_of(template)):
        waiting += context.live_subclasses
    for tensor in map(strategies.shard_of, waiting):
        if subclasses.is_subclass(tensor):
            yield tensor
            waiting += subclasses.parts_of(tensor).values()


def _sparse(kind: str, parts: dict[str, Tensor], shape: Any, name: str) -> Tensor:
    try:
        return subclasses.sparse_tensor(kind, parts, shape)
    except (RuntimeError, KeyError) as error:
        raise DamagedCheckpointError(
            f"{name} is no valid sparse tensor: {error}"
        ) from None
