"""Fits saved keys to a model of transformers, diffusers or PEFT, as their loads do."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from asyncckpt.errors import MismatchError, UnsupportedStateError, format_truncated
from asyncckpt.format.conversion import Step, Weight, weights_in
from asyncckpt.format.regions import Shape
from asyncckpt.load.fitting import hub_adapters, hub_buffers
from asyncckpt.load.fitting.hub_conversions import ignored, place
from asyncckpt.load.fitting.hub_models import HubModel, hub_models, live_params
from asyncckpt.state.models import ModelView
from asyncckpt.state.restore import Restoration

_QUANTIZED = re.compile(
    r"(\.weight_(scale(_inv)?|packed)|\.qweight|\.absmax|\.SCB|_proj_(blocks|scales))$"
)
_MEANINGFUL = re.compile(
    r"n(um_attention|um_key_value)?_heads?|rope_(theta|type)|hidden_act(ivation)?"
    r"|activation_function|\w+_eps(ilon)?|num_experts_per_tok|sliding_window"
)


def convert_keys(
    view: ModelView, shapes: Mapping[str, Shape], *, is_original: bool = False
) -> dict[str, Step] | None:
    """Return how each live key is made of the saved ones, or None if nothing changes.

    A saved key that has no place keeps its name. ``is_original`` tells that
    ``save_pretrained`` wrote the tensors.
    """
    live = live_params(view)
    if not is_original and all(
        key in live and tuple(live[key].shape) == shape for key, shape in shapes.items()
    ):
        return None
    weights = {key: Weight(key, shape) for key, shape in shapes.items()}
    steps: dict[str, Step] = {}
    taken: set[str] = set()
    for found in hub_models(view):
        saved = {key: w for key, w in weights.items() if key.startswith(found.outer)}
        made, dropped = _convert(found, saved, is_original)
        steps |= made
        taken |= dropped | {w.name for step in made.values() for w in weights_in(step)}
    if not taken:
        return None
    left = {key: weight for key, weight in weights.items() if key not in taken}
    if twice := [key for key in left if key in steps]:
        others = (weight.name for weight in weights_in(steps[twice[0]]))
        raise MismatchError(
            f"The checkpoint has {twice[0]} twice: also as "
            f"{format_truncated(others, 3)}. Nothing was changed."
        )
    return steps | left


def _convert(
    found: HubModel, saved: Mapping[str, Weight], is_original: bool
) -> tuple[dict[str, Step], set[str]]:
    """Return the steps by live key, and the saved keys that are dropped on purpose."""
    keys = found.base_keys()
    has_adapter = hub_adapters.has_adapter(found, saved)
    if has_adapter:
        in_file = hub_adapters.adapter_keys(found)
        exact = {hub_adapters.without_prefix(found, key): [key] for key in found.params}
        keys = keys | in_file | exact
    else:
        for name, copies in hub_adapters.copies(found).items():
            keys[name] = [*keys.get(name, ()), *copies]
    wanted = {name: tuple(found.params[live[0]].shape) for name, live in keys.items()}
    named = {hub_adapters.without_prefix(found, key): w for key, w in saved.items()}
    placed = place(
        found, named, wanted, is_original=is_original, renames_only=has_adapter
    )
    if has_adapter:
        chosen = {name: keys[name] for name in placed.steps if name in in_file}
        hub_adapters.refuse_rival_adapters(found, chosen)
    elif found.peft and placed.steps:
        hub_adapters.refuse_changed_base(found)
    _, unwanted = ignored(found, (), placed.unplaced.values())
    dropped = {key for key, name in placed.unplaced.items() if name in unwanted}
    if scales := [
        key
        for key in placed.unplaced
        if key not in dropped and _QUANTIZED.search(key) and found.is_transformers
    ]:
        raise UnsupportedStateError(
            f"The checkpoint is quantized in a way that this model is not: it has "
            f"{format_truncated(scales, 3)}. Load it with from_pretrained instead."
        )
    steps = {
        key: step
        for name, step in placed.steps.items()
        for key in keys.get(name, [found.prefix + name])
    }
    return steps, dropped


def may_lack(view: ModelView, present: Collection[str]) -> set[str]:
    """Return the live keys that a file with the ``present`` ones leaves out by design.

    Those that still have empty storage are not among them. A tie that empty storage
    has broken is refused.
    """
    lacking = set()
    for found in hub_models(view):
        hub_buffers.refuse_broken_ties(found, present)
        missing = {key for key in found.params if key not in present}
        if len(missing) in (0, len(found.params)):
            continue
        names, _ = ignored(found, {found.own_name(key) for key in missing}, ())
        allowed = hub_adapters.left_out(found, present)
        allowed |= {key for key in missing if found.own_name(key) in names}
        lacking |= {k for k in allowed & missing if not hub_buffers.is_empty(found, k)}
    return lacking


def plan_empty_buffers(restoration: Restoration, *, is_imported: bool) -> None:
    """Have the buffers filled that ``to_empty`` has emptied, and no checkpoint holds.

    For a checkpoint of ours, this looks only at a model that was built on the meta
    device, and refuses none: a program may fill them itself after the load.
    """
    for view in restoration.models:
        for found in hub_models(view):
            if not (is_imported or found.was_built_on_meta):
                continue
            try:
                refills = hub_buffers.refills(found, restoration.notes)
            except UnsupportedStateError as error:
                if is_imported:
                    raise
                restoration.notes.append(str(error))
            else:
                restoration.add_step(view.name, partial(_fill, refills))
                if is_imported and (refills or found.was_built_on_meta):
                    restoration.notes.extend(hub_buffers.tie_notes(found))


def _fill(refills: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, value in refills:
        buffer.detach().copy_(value)


def adapter_misfits(view: ModelView, description: Mapping[str, Any]) -> list[str]:
    """Compare the config that came with an adapter's file with the live adapter's."""
    config = description.get("adapter", {}).get("config")
    models = hub_models(view) if isinstance(config, dict) else ()
    return [text for m in models for text in hub_adapters.changed_settings(m, config)]


def changed_config(view: ModelView, description: Mapping[str, Any]) -> list[str]:
    """List the settings that differ from a saved config's, and change no shape."""
    saved, config = description.get("config"), getattr(view.root, "config", None)
    if not (isinstance(saved, dict) and config and hasattr(config, "to_dict")):
        return []
    # transformers 5 has moved rope_theta into rope_parameters.
    then, now = (
        {
            **each,
            **(rope if isinstance(rope := each.get("rope_parameters"), dict) else {}),
        }
        for each in (saved, config.to_dict())
    )
    return [
        f"{key}={then[key]!r}, not {now[key]!r}"
        for key in then
        if _MEANINGFUL.fullmatch(key) and None not in (then[key], now.get(key))
        if then[key] != now[key]
    ]
