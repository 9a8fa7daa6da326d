"""Finds a model's ``state_dict`` among the values of the object that wraps it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from asyncckpt.errors import format_truncated
from asyncckpt.exporting.adapter import adapter_names
from asyncckpt.exporting.model import StoredModel, refusal
from asyncckpt.format import trees
from asyncckpt.format.description import Wrapped
from asyncckpt.format.manifest import Saved
from asyncckpt.format.pieces import EXACT_KINDS, Kind, TensorInfo
from asyncckpt.format.stored_values import stored_values

Entries = dict[str, TensorInfo | None]  # of one dict; None for what is not a tensor

# What wrappers inside a model may add to its keys.
_WRAPPERS = frozenset(
    ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
)
_REMEDY = (
    "Load the checkpoint and call save_pretrained, or save the model under a key of "
    "its own."
)


def add_wrapped_tensors(saved: Saved, model: StoredModel, wrapped: Wrapped) -> None:
    """Just one dict must have the model's keys, with the same prefix before each."""
    kinds: dict[str, Kind] = dict.fromkeys(wrapped.weights, "weight")
    kinds |= dict.fromkeys(wrapped.buffers, "buffer")
    kinds |= {key: kinds[to] for key, to in wrapped.aliases.items() if to in kinds}
    needed = list(kinds)
    if adapter := model.description.adapter:  # Its base is often left out.
        under = model.description.under
        names = adapter_names(adapter, [key.removeprefix(under) for key in kinds])
        needed = [under + name for name in names.values()]
    entries = _only_match(saved, model.name, needed)
    for key, first in wrapped.aliases.items():  # The object may have copied each.
        if entries.get(key) and entries.get(first):
            entries[key] = entries[first]
    copies: dict[int, TensorInfo] = {}  # so that tied names still share one object
    for key, tensor in entries.items():
        if tensor is None:
            model.left_out.append(key)
        elif kinds.get(key) == "weight" and _is_uncompared(saved, tensor):
            reason = f"each rank stored a copy of {key}, and those may differ"
            raise refusal(model.name, reason, _REMEDY)
        elif key in kinds:
            copy = replace(tensor, kind=kinds[key])
            model.tensors[key] = copies.setdefault(id(tensor), copy)
        elif tensor.kind in EXACT_KINDS:
            reason = f"it stores {key} beside the model's own weights"
            raise refusal(model.name, reason, _REMEDY)
        else:
            model.tensors[key] = tensor
            model.extra.append(key)


def _is_uncompared(saved: Saved, tensor: TensorInfo) -> bool:
    """Whether the object returned a copy, which a save cannot tell for a weight."""
    is_only = saved.manifest.world_size == 1 or saved.is_shared(tensor)
    return tensor.kind not in EXACT_KINDS and not is_only


def _only_match(saved: Saved, name: str, needed: list[str]) -> Entries:
    found = dict(_candidates(_dicts(saved, name), needed[0])) if needed else {}
    absent = {
        place: [key for key in needed if not entries.get(key)]
        for place, entries in found.items()
    }
    whole = [place for place in found if not absent[place]]
    if len(whole) > 1:
        places = format_truncated(repr("/".join(map(str, place))) for place in whole)
        raise refusal(name, f"it has the model's keys in each of {places}", _REMEDY)
    if not whole:
        fewest = min(absent.values(), key=len, default=needed)
        keys = format_truncated(fewest, 3)
        reason = f"its state_dict does not have {keys} with the model's other keys"
        raise refusal(name, reason, _REMEDY)
    return found[whole[0]]


def _dicts(saved: Saved, name: str) -> dict[trees.Path, Entries]:
    """Return the union over all stages of each dict, by its path."""
    dicts: dict[trees.Path, Entries] = defaultdict(dict)
    for stored in stored_values(saved, name):
        for path, node in trees.walk(stored.value):
            if path and isinstance(path[-1], str):
                parts = (part for part in path[-1].split(".") if part not in _WRAPPERS)
                dicts[path[:-1]].setdefault(".".join(parts), stored.tensor(node))
    return dicts


def _candidates(
    dicts: dict[trees.Path, Entries], key: str
) -> Iterator[tuple[trees.Path, Entries]]:
    """Yield each dict that has ``key`` after some prefix, with that prefix removed."""
    for path, entries in dicts.items():
        for found in entries:
            if found == key or found.endswith((f".{key}", f"/{key}")):
                prefix = found.removesuffix(key)
                inside = (
                    item for item in entries.items() if item[0].startswith(prefix)
                )
                yield (
                    (*path, prefix) if prefix else path,
                    {name.removeprefix(prefix): tensor for name, tensor in inside},
                )
