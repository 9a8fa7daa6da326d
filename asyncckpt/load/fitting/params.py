"""Pairs a live optimizer's parameters with a saved one's, by name or by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from asyncckpt.format.conversion import Step, weights_in
from asyncckpt.format.regions import Shape
from asyncckpt.load.fitting.fit import Fit, StoredRef, converted
from asyncckpt.load.sources.state_dicts import OptimizerState

BY_POSITION = "Saved by position, which has another meaning here"


class LiveParam(NamedTuple):
    name: str
    keys: Sequence[str]  # in its model's state_dict; a tied weight has several
    shape: Shape | None
    trains: bool
    step: Step | None = None  # if its weight was put together from other keys


class SavedParam(NamedTuple):
    group: int
    state: dict[str, Any]


def pair_params(
    fit: Fit, name: str, saved: OptimizerState, groups: list[list[LiveParam]]
) -> dict[str, SavedParam] | None:
    """Return what was saved for each live parameter, or refuse the optimizer."""
    params = {
        param: SavedParam(number, saved.state.get(param, {}))
        for number, group in enumerate(saved.groups)
        for param in group.params
    }
    if not saved.is_positional:
        live = [param for group in groups for param in group]
        named = _by_name(fit, params, live)
        is_repeated = len({id(each) for each in named.values()}) < len(named)
        is_whole = all(param.name in named for param in live if param.trains)
        if saved.by_position and (is_repeated or not is_whole):
            return pair_params(fit, name, saved.by_position, groups)
        if is_repeated:
            what = f"{name} updates several weights that were saved under one name"
            fit.refuse(name, "Ambiguous", what)
        return None if is_repeated else named
    if id(saved) in fit.given:
        what = f"the state of {name}, of which there is only one for several"
    elif len(fit.renames.rules) > 1 and not all(_is_in_order(fit, g) for g in groups):
        what = f"the state of {name}, as rename moves weights to each other's places"
    elif (paired := _by_position(fit, saved, params, groups)) is not None:
        fit.given.add(id(saved))
        return paired
    else:
        theirs = [len(group.params) for group in saved.groups]
        ours = [len(group) for group in groups]
        what = (
            f"the state of {name}, whose groups had {theirs} parameters, and have "
            f"{ours} here{', of other shapes' if theirs == ours else ''}. Build it "
            "with the groups and the order of the saved run"
        )
    fit.refuse(name, BY_POSITION, what)
    return None


def _is_in_order(fit: Fit, group: list[LiveParam]) -> bool:
    """Whether these weights were saved in this order, as far as that is known."""
    found = ([fit.places[k] for k in param.keys if k in fit.places] for param in group)
    places = [min(each) for each in found if each]
    return places == sorted(places)


def _by_name(
    fit: Fit, saved: dict[str | int, SavedParam], live: list[LiveParam]
) -> dict[str, SavedParam]:
    keys = fit.live_keys(map(str, saved), [key for p in live for key in p.keys])
    named = {key: saved[saved_key] for key, saved_key in keys.items()}
    paired = {}
    for param in live:
        own = [named[key] for key in param.keys if key in named]
        if param.step and (joined := _joined(param.step, named)):
            own = [joined] if not own or _fits(joined, param) else own
        if own:
            paired[param.name] = max(own, key=lambda each: bool(each.state))
    return paired


def _joined(step: Step, named: dict[str, SavedParam]) -> SavedParam | None:
    """Put a converted weight's moments together as the weight was."""
    keys = [weight.name for weight in weights_in(step)]
    if not all(key in named for key in keys):
        return None
    first, state = named[keys[0]], dict[str, Any]()
    if any(named[key].state.keys() != first.state.keys() for key in keys):
        return None
    for entry, value in first.state.items():
        state[entry] = value
        if isinstance(value, StoredRef) and value.shape:
            moments = {key: named[key].state[entry] for key in keys}
            if (moment := converted(step, moments)) is None:
                return None
            state[entry] = moment
    return SavedParam(first.group, state)


def _by_position(
    fit: Fit,
    saved: OptimizerState,
    params: dict[str | int, SavedParam],
    groups: list[list[LiveParam]],
) -> dict[str, SavedParam] | None:
    listed = [[params[param] for param in group.params] for group in saved.groups]
    # DeepSpeed drops frozen weights from its groups, and those never have state.
    stateful = [[param for param in group if param.state] for group in listed]
    trained = [[param for param in group if param.trains] for group in groups]
    pairings = [(listed, groups), (listed, trained)]
    if _lacks_state_where_frozen(fit, listed):
        pairings.append((stateful, trained))
    for theirs, ours in pairings:
        theirs, ours = list(filter(None, theirs)), list(filter(None, ours))
        if list(map(len, theirs)) != list(map(len, ours)):
            continue
        pairs = [
            p
            for both in zip(theirs, ours, strict=True)
            for p in zip(*both, strict=True)
        ]
        if all(_fits(*pair) for pair in pairs):
            return {live.name: found for found, live in pairs}
    return None


def _lacks_state_where_frozen(fit: Fit, listed: list[list[SavedParam]]) -> bool:
    """Whether the saved one had all weights, and stepped those that train here."""
    ours = [not param.frozen for view in fit.job.models for param in view.weights]
    theirs = [bool(param.state) for group in listed for param in group]
    # Only a single group has the model's order.
    return ours == theirs if len(listed) == 1 else sorted(ours) == sorted(theirs)


def _fits(saved: SavedParam, live: LiveParam) -> bool:
    """Whether its moments have the weight's shape. Factored ones prove nothing."""
    shapes = [value.shape for value in saved.state.values() if hasattr(value, "shape")]
    moments = {shape for shape in shapes if shape}
    return len(moments) != 1 or live.shape is None or live.shape in moments
