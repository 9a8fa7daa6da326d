"""Compares what gave a model's saved tensors their meaning with what does here."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from torch import Tensor

from asyncckpt.errors import format_truncated
from asyncckpt.format import values
from asyncckpt.state import adapters
from asyncckpt.state.guard import Subtree
from asyncckpt.state.models import ModelView
from asyncckpt.state.packing import ModelDetails
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.model_parts import details_in


def compare_trained(context: Context, view: ModelView) -> None:
    """Say which weights train here but did not in the saved run, and the reverse."""

    @cache
    def listed_by(rank: int) -> tuple[bool, set[str]] | None:
        """Return whether the rank listed its frozen weights, and those that it did."""
        parts = context.stored.parts(view.name, rank)
        if not (details := parts and details_in(view.name, parts[0])):
            return None
        lists_frozen = details.trained is None
        return lists_frozen, set(
            details.frozen if lists_frozen else details.trained or ()
        )

    changed: dict[bool, list[str]] = {True: [], False: []}
    for param in view.weights:
        stored, origin = context.find(param.name), context.stored.origin(param.name)
        if not (stored and origin) or 0 in stored.shape:
            continue
        if found := listed_by(context.holder_of(stored)):
            lists_frozen, listed = found
            is_listed = not listed.isdisjoint((origin.name, stored.name))
            if (is_listed == lists_frozen) != param.frozen:
                changed[param.frozen].append(param.name)
    for frozen, names in changed.items():
        if names:
            then, now = ("training", "frozen") if frozen else ("frozen", "trainable")
            context.notes.append(
                f"These weights were {then} at the save, but are {now} here: "
                f"{format_truncated(names)}. To go on as the saved run did, call "
                f"requires_grad_({frozen}) on them."
            )


def forms_by_rank(context: Context, view: ModelView) -> Callable[[int], dict[str, str]]:
    """Return a function that gives the forms of a saved rank's tensors, by name."""

    @cache
    def forms_of(rank: int) -> dict[str, str]:
        parts = (
            details_in(view.name, p) for p in context.stored.parts(view.name, rank)
        )
        listed = (
            item for details in parts if details for item in details.forms.items()
        )
        return {name: form for form, names in listed for name in names}

    return forms_of


def prepare_adapters(
    context: Context,
    view: ModelView,
    details: ModelDetails | None,
    tensors: list[Tensor],
    self_saving: Collection[str],
) -> Step:
    """Return the step that gives adapter layers their state, once weights are filled.

    A layer is left merged or unmerged, as the program had it before the load.
    """
    name, layers = view.name, view.adapters
    if details is None or not layers:
        return lambda: None
    _compare_settings(context, view, details)
    states = values.decode(details.adapters, tensors)
    layers = {
        prefix: layer
        for prefix, layer in layers.items()
        if adapters.is_pefts(layer) or prefix not in self_saving
    }
    wanted = {prefix: adapters.merged_in(layer) for prefix, layer in layers.items()}

    def apply() -> None:
        for prefix, layer in layers.items():
            adapters.restore(layer, states.get(prefix, {}))
        changed = [p for p in layers if adapters.merged_in(layers[p]) != wanted[p]]
        if not changed:
            return
        was = "merged" if adapters.merged_in(layers[changed[0]]) else "not merged"
        result = "so it is here too. Merge or unmerge it as your program expects"
        if all(_can_merge(context, layers[prefix]) for prefix in changed):
            result = "so it was loaded that way, and then put as this program had it"
            for prefix in changed:
                _merge_only(layers[prefix], wanted[prefix])
        where = format_truncated((f"{name}/{prefix[:-1]}" for prefix in changed), 2)
        context.notes.append(f"The adapter of {where} was {was} at the save, {result}.")

    return apply


def _can_merge(context: Context, layer: Any) -> bool:
    return (
        adapters.is_pefts(layer) and not Subtree(layer, context.job.layout).is_sharded
    )


def _merge_only(layer: Any, names: Any) -> None:
    if layer.merged_adapters and layer.merged_adapters != names:
        layer.unmerge()
    if names and not layer.merged_adapters:
        layer.merge(adapter_names=names)


def _compare_settings(context: Context, view: ModelView, details: ModelDetails) -> None:
    name, layers = view.name, view.adapters
    changed = defaultdict(list)
    for saved in details.settings:
        for prefix in filter(layers.__contains__, saved.layers):
            for key, value in adapters.settings_of(layers[prefix]).items():
                if saved.values.get(key, value) != value:
                    changed[key, saved.values[key], value].append(
                        f"{name}/{prefix[:-1]}"
                    )
    for (key, then, now), where in changed.items():
        context.notes.append(
            f"The {key} of {format_truncated(where, 2)} was {then} at the save, and is "
            f"{now} here, so the same weights have another effect. This launch's value "
            "holds."
        )
