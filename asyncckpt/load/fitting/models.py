"""Gives a live model the entries of a saved ``state_dict``."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from asyncckpt.errors import format_truncated
from asyncckpt.format.conversion import Weight, weights_in
from asyncckpt.format.pieces import Component, Kind
from asyncckpt.format.values import TensorRef
from asyncckpt.load.fitting import hub
from asyncckpt.load.fitting.fit import UNREADABLE, Fit, StoredRef, converted
from asyncckpt.load.fitting.hub_models import live_params
from asyncckpt.load.sources.builder import ValuePacker
from asyncckpt.load.sources.imported import unread_in, weights_of
from asyncckpt.load.sources.state_dicts import StateDict, unwrapped_key
from asyncckpt.state.extras import Extras, extras_now
from asyncckpt.state.launch import plain
from asyncckpt.state.models import ModelView, digest_of_names
from asyncckpt.state.restore.models import UNEXPECTED
from asyncckpt.strategies.layout import Param

LEFT_OUT = "By design, such a file has no"


def fit_model(fit: Fit, view: ModelView) -> None:
    name, keys = view.name, keys_of(view)
    found = fit.choose(name, "model", keys, view.part)
    if found is None:
        return
    extras = extras_now(fit.job, view) or Extras()
    entries = model_entries(fit, found, name, keys, view)
    omitted = hub.may_lack(view, entries.keys())
    for prefix, listed in extras.keys.items():
        prefix = prefix.replace("<wrapper>.", "")
        for key, own in listed.renamed.items():
            if (key := unwrapped_key(prefix + key)) in entries:
                entries[unwrapped_key(prefix + own)] = entries.pop(key)
        omitted |= {unwrapped_key(prefix + key) for key in listed.omitted}
    _add_weights(fit, view, entries, omitted)
    packer = ValuePacker(fit.listing, name, ties=False)
    value = packer.node(_extra_state(fit, view, entries, extras))
    packed: dict[str, Any] = {"value": value, "weights": digest_of_names(view)}
    if versions := _older_versions(fit, found, view):
        packed["details"] = {"versions": versions}
    fit.listing.add_value(name, Component("model"), packer, **packed)


def _older_versions(fit: Fit, found: StateDict, view: ModelView) -> dict[str, Any]:
    """Return the modules' versions at the save, unless they are as now or unknown."""
    metadata = getattr(found.value, "_metadata", {})
    saved = {
        unwrapped_key(f"{prefix}.version".removeprefix(".")): entry["version"]
        for prefix, entry in metadata.items()
        if isinstance(entry, dict) and type(entry.get("version")) is int
    }
    if all(key.startswith("module.") for key in found.value):  # DDP's own is no use.
        saved = {key: each for key, each in saved.items() if key.startswith("module.")}
    keys = fit.live_keys(saved, keys_of(view))
    live = {
        custom.name: plain(custom.module._version) for custom in view.custom_modules
    }
    then = {n: saved[keys[f"{n}version"]] for n in live if f"{n}version" in keys}
    return live | then if live | then != live else {}


def keys_of(view: ModelView) -> set[str]:
    return set(live_params(view))


def model_entries(
    fit: Fit, found: StateDict, name: str, keys: Collection[str], view: ModelView | None
) -> dict[str, Any]:
    """Return the saved entries by this job's keys, converted as transformers would."""
    saved = weights_of(found)
    own, places = fit.live_keys(saved, keys), {key: at for at, key in enumerate(saved)}
    entries = {live: saved[key] for live, key in own.items()}
    fit.places |= {live: places[key] for live, key in own.items()}
    if view is None:
        return entries
    tensors = {
        key: each for key, each in entries.items() if isinstance(each, StoredRef)
    }
    shapes = {key: tensor.shape for key, tensor in tensors.items()}
    export = fit.export_of(found)
    if changed := hub.adapter_misfits(view, export):
        fit.misfits["The adapter's settings differ"] += changed
    if changed := hub.changed_config(view, export):
        fit.notes.append(
            f"The checkpoint's config has {format_truncated(changed)}, so the same "
            "weights compute something else here."
        )
    # Only where save_pretrained wrote the weights does the reader record just this.
    is_original = export.get("original") == {}
    if (steps := hub.convert_keys(view, shapes, is_original=is_original)) is None:
        return entries
    result = {key: value for key, value in entries.items() if key not in tensors}
    for key, step in steps.items():
        if tensor := converted(step, tensors):
            result[key] = tensor
        else:
            fit.misfits["Types differ"].append(f"among the parts of {name}/{key}")
        if not (isinstance(step, Weight) and step.name == key):
            fit.steps[f"{name}/{key}"] = step
    used = {weight.name for step in steps.values() for weight in weights_in(step)}
    fit.account_for([tensor for key, tensor in tensors.items() if key not in used])
    return result


def _add_weights(
    fit: Fit, view: ModelView, entries: dict[str, Any], omitted: set[str]
) -> None:
    prefix, unchanged = f"{view.name}/", []
    kinds: tuple[Kind, Kind] = "weight", "buffer"
    for kind, params in zip(kinds, (view.weights, view.buffers), strict=True):
        for param in params:
            names = (n for n in (param.name, *param.aliases) if n.startswith(prefix))
            found = {name: entries.get(name[len(prefix) :]) for name in names}
            tensors = [each for each in found.values() if isinstance(each, TensorRef)]
            # safetensors keeps a tied weight under just one of its names.
            for name, own in found.items() if tensors else ():
                tensor = tensors[0]
                if _is_copy(fit, own, tensor, param):
                    fit.account_for(own)
                elif isinstance(own, TensorRef):
                    tensor = own  # The restoration compares them.
                fit.listing.add_tensor(name, tensor, kind, ties=True)
            if tensors or not found:
                continue
            if unread := unread_in(found):
                fit.misfits[UNREADABLE].append(f"{param.name} is a {unread}")
                fit.withheld.add(param.name)
            elif all(name[len(prefix) :] in omitted for name in found):
                fit.withheld.add(param.name)
                unchanged.append(param.name)
    if unchanged:
        fit.notes.append(
            f"{LEFT_OUT} {format_truncated(unchanged, 3)}, which "
            "keep the values that this program gave them."
        )


def _is_copy(fit: Fit, one: Any, other: TensorRef, param: Param) -> bool:
    """DCP stores a tied weight under each name. Equal CRCs spare reading it twice."""
    return (
        one is not other
        and isinstance(one, StoredRef)
        and isinstance(other, StoredRef)
        and one.shape == param.shape == other.shape
        and fit.source.are_equal(one.tensor, other.tensor, param.region)
    )


def _extra_state(
    fit: Fit, view: ModelView, entries: dict[str, Any], live: Extras
) -> dict[str, dict[str, Any]]:
    """File the entries that are no weights under the modules whose code wrote them."""
    keys, nodes = keys_of(view), dict[str, dict[str, Any]]()
    written = {
        unwrapped_key(prefix.replace("<wrapper>.", "") + key): (prefix, key)
        for prefix, found in live.entries.items()
        for key in found
    }
    for custom in view.custom_modules:
        if custom.overrides("set_extra_state"):
            written.setdefault(
                f"{custom.name}_extra_state", (custom.name, "_extra_state")
            )
    modules = {key.rpartition(".")[0] for key in keys}
    for key, value in entries.items():
        if key in written:
            if unread := unread_in(value):
                fit.misfits[UNREADABLE].append(f"{view.name}/{key} holds a {unread}")
            else:
                prefix, own = written[key]
                nodes.setdefault(prefix, {})[own] = value
        elif isinstance(value, TensorRef) or value is None:
            continue  # A tensor is reported once it is known that no stage takes it.
        elif key not in keys and key.rpartition(".")[0] in modules:
            fit.misfits[UNEXPECTED].append(f"{view.name}/{key}")
    return nodes
