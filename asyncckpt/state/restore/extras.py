"""Plans the load of what a model keeps beside its weights and buffers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from asyncckpt.errors import MismatchError, format_truncated
from asyncckpt.format import values
from asyncckpt.state.extras import Extras, Keys
from asyncckpt.state.models import ModelView
from asyncckpt.state.own_code import CustomModule
from asyncckpt.state.packing import ModelDetails
from asyncckpt.state.restore import meaning
from asyncckpt.state.restore.composites import OTHER_FORM
from asyncckpt.state.restore.context import Context, Step
from asyncckpt.state.restore.model_parts import join_model
from asyncckpt.state.restore.models import MISSING, UNEXPECTED
from asyncckpt.state.restore.own_code import (
    OwnLoad,
    SavedModel,
    by_path,
    read_loaded,
    readers,
)
from asyncckpt.state.restore.resize import plan_resizes, zeros
from asyncckpt.state.restore.tensors import LiveValue
from asyncckpt.strategies import local_of


def plan_extras(context: Context, view: ModelView, live: Extras | None) -> None:
    """Plan the extra state. ``live`` is what saving code gives now, if it runs."""
    name, joined = view.name, join_model(context, view, live)
    if joined is None:
        return
    nodes, details, templates = joined.nodes, joined.details, None
    if live and any(tensor.spread for tensor in joined.tensors.described):
        templates = LiveValue(live.entries, name).templates(nodes)
    tensors = joined.tensors.plan(templates)
    if tensors is None:
        return
    nodes = _fitting(context, view, nodes, tensors, live)
    resized = {}
    if any(readers(view)):
        blank = [zeros(tensor.shape, tensor.dtype) for tensor in tensors]
        trial = SavedModel({}, {}, None)
        with suppress(Exception):  # A user's codec may not take zeros.
            trial = _decoded(view, nodes, details, blank)
        resized = plan_resizes(context, view, trial)

    def prepare() -> Step:
        saved = _decoded(view, nodes, details, tensors)
        restore_adapters = meaning.prepare_adapters(
            context, view, details, tensors, nodes.keys()
        )

        def apply() -> None:
            load = OwnLoad(view, context.job.layout, saved, resized)
            load.run()
            if stopped := dict.fromkeys(load.stopped + view.blocked):
                titles = (_title(name, custom.name) for custom in stopped)
                context.notes.append(
                    f"The loading code of {format_truncated(titles, 3)} "
                    "did not run to its end, since it needs whole weights and they are "
                    "sharded. Weights and buffers are restored. Renew by hand what it "
                    "derives from them."
                )
            if load.unread:
                _fill_unread(context, view, load.unread)
            restore_adapters()

        return apply

    context.preparations.append((name, prepare))


def _decoded(
    view: ModelView,
    nodes: dict[str, Any],
    details: ModelDetails | None,
    tensors: list[Tensor],
) -> SavedModel:
    entries = by_path(view, values.decode(nodes, tensors))
    if details is None:
        return SavedModel(entries, {}, None)
    decoded = values.decode(details.keys, tensors)
    keys = values.convert(decoded, dict[str, Keys], f"the keys of {view.name} are")
    return SavedModel(entries, keys, details.versions)


def _fitting(
    context: Context,
    view: ModelView,
    nodes: dict[str, Any],
    tensors: list[Tensor],
    live: Extras | None,
) -> dict[str, Any]:
    """Report the modules whose entries do not fit, and return those of the others."""
    name = view.name
    custom = {each.name: each for each in view.custom_modules}
    outer = list(readers(view))
    fitting = {}
    for prefix, entries in nodes.items():
        module = custom.get(prefix)
        if module is None:
            context.misfits[UNEXPECTED].append(
                f"the extra state of {_title(name, prefix)}"
            )
            continue
        is_read = any(reader.contains(module) for reader in outer)
        stored = {
            key: tensors[node["v"]]
            for key, node in entries.items()
            if isinstance(node, dict) and node.get("$") == "tensor"
        }
        ours = live.entries.get(prefix) if live and not module.reads_state else None
        if ours and (difference := _other_form(stored, ours, is_read)):
            context.misfits[OTHER_FORM].append(
                f"{_title(name, prefix)} has {difference}"
            )
            context.withheld.update(
                param.name
                for param in (*view.weights, *view.buffers)
                if param.name.startswith(f"{name}/{prefix}") and holds_codes(param.live)
            )
        else:
            fitting[prefix] = entries
    for prefix, entries in live.entries.items() if live else ():
        if prefix not in nodes and not _are_weights(
            context, name, custom[prefix], entries
        ):
            context.misfits[MISSING].append(
                f"the extra state of {_title(name, prefix)}"
            )
    return fitting


def _are_weights(
    context: Context, name: str, custom: CustomModule, entries: Mapping[str, Any]
) -> bool:
    """Whether saving code only converted tensors that the checkpoint has unchanged."""
    return all(context.find(f"{name}/{custom.name}{key}") for key in entries)


def _other_form(
    stored: Mapping[str, Tensor], entries: Mapping[str, Any], is_read: bool
) -> str:
    """How the tensors differ that a module writes, but has no code to read.

    Where a module around it ``is_read``, that one's code may add or resize some.
    """
    live = {key: value for key, value in entries.items() if isinstance(value, Tensor)}
    theirs, ours = (
        sorted(one.keys() - other.keys() - {"_extra_state"})
        for one, other in ((stored, live), (live, stored))
    )
    if (theirs and ours) or ((theirs or ours) and not is_read):
        return (
            f"{format_truncated(theirs, 3) or 'nothing more'} in the checkpoint, "
            f"{format_truncated(ours, 3) or 'nothing more'} here"
        )
    for key in () if is_read else sorted(stored.keys() & live.keys()):
        shapes = [list(tensor.shape) for tensor in (stored[key], live[key])]
        varies = key == "_extra_state" or SETTINGS in key
        if shapes[0] != shapes[1] and not varies:
            return f"{key} {shapes[0]} in the checkpoint, {shapes[1]} here"
    return ""


def _fill_unread(context: Context, view: ModelView, unread: dict[str, Any]) -> None:
    """Copy entries that no code read into the live tensors that they were made from."""
    name, layout = view.name, context.job.layout

    def unequal() -> dict[str, Any]:
        live = by_path(view, read_loaded(view, layout).entries)
        return {k: live.get(k) for k in unread if not _same(live.get(k), unread[k])}

    if not (differing := unequal()):
        return
    entries = read_loaded(view, layout).entries
    for custom in view.custom_modules:
        live = entries.get(custom.name, {})
        saved = {
            k: unread[custom.path + k] for k in live if custom.path + k in differing
        }
        restore_offsets(custom.module, live, saved)
        for key, value in saved.items():
            if _alike(live[key], value):
                live[key].copy_(value)
    differing = unequal()
    if lost := [key for key in differing if isinstance(unread[key], Tensor)]:
        raise MismatchError(
            "\n".join(f"{key} does not take its saved value" for key in lost)
        )
    if differing:
        context.notes.append(
            f"{name} has no loading code that takes its saved "
            f"{format_truncated(differing, 3)}."
        )


def _alike(live: object, saved: object) -> bool:
    return (
        isinstance(live, Tensor)
        and isinstance(saved, Tensor)
        and live.shape == saved.shape
    )


def _same(live: Any, saved: Any) -> bool:
    if not _alike(live, saved):
        return repr(live) == repr(saved)
    live = local_of(live)
    saved = local_of(saved).to(live)
    return bool(((live == saved) | ((live != live) & (saved != saved))).all())  # NaNs


def _title(name: str, prefix: str) -> str:
    return f"{name}/{prefix[:-1]}" if prefix else name


# bitsandbytes keeps a 4-bit weight's settings as JSON, in a tensor whose key has this
# text and then nf4 or fp4.
SETTINGS = ".quant_state.bitsandbytes__"


def holds_codes(weight: Tensor) -> bool:
    """Whether the elements of ``weight`` may mean nothing without further state."""
    return not weight.is_floating_point() or hasattr(weight, "quant_state")


def restore_offsets(
    module: nn.Module, live: Mapping[str, Any], saved: Mapping[str, Any]
) -> None:
    """Restore the mean of the scales, which is kept in the settings."""
    for key in live.keys() & saved.keys():
        weight, found, _ = key.partition(SETTINGS)
        if not found:
            continue
        offset = json.loads(bytes(saved[key].tolist())).get("nested_offset")
        scales = live[f"{weight}.absmax"].data_ptr()
        for owner in (*module.parameters(), *module.modules()):
            state = getattr(owner, "quant_state", None)
            if offset is not None and state and state.absmax.data_ptr() == scales:
                state.offset.fill_(offset)
