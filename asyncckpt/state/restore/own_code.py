"""Runs a model's own loading code, once its weights and buffers have been filled."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.modules.module import _IncompatibleKeys
from torch.nn.parameter import is_lazy

from asyncckpt.state.extras import Extras, Keys, read_extras
from asyncckpt.state.guard import NeedsWholeWeights, Subtree, storage_id
from asyncckpt.state.models import ModelView
from asyncckpt.state.own_code import CustomModule, strategy_hooks
from asyncckpt.strategies import local_bytes, local_of
from asyncckpt.strategies.layout import Layout

# Loading code is handed copies. Beyond this size they are made in host memory.
_DEVICE_COPY_BYTES = 256 << 20


@dataclass
class SavedModel:
    """What a model's ``state_dict`` held beside its weights and buffers."""

    entries: dict[str, Any]  # by their keys in the state_dict of the whole model
    keys: dict[str, Keys]  # by the name of the module
    versions: dict[str, Any] | None  # None if the checkpoint does not tell


def readers(view: ModelView) -> Iterator[CustomModule]:
    """The outermost modules whose loading code is handed a ``state_dict``."""
    outer = None
    for custom in view.custom_modules:
        if custom.reads_state and not (outer and outer.contains(custom)):
            yield (outer := custom)


def read_loaded(view: ModelView, layout: Layout) -> Extras:
    """Run the saving code in mid-load. What it writes into buffers is undone."""
    loaded = [(p.data, p.data.to("cpu", copy=True)) for p in view.buffers]
    extras = read_extras(view, layout)
    for buffer, values in loaded:
        if buffer.shape == values.shape:
            buffer.copy_(values)
    return extras


def by_path(view: ModelView, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Turn entries by module and key into entries by their key in the whole model."""
    return {
        custom.path + key: value
        for custom in view.custom_modules
        for key, value in entries.get(custom.name, {}).items()
    }


def state_for(
    reader: CustomModule,
    view: ModelView,
    subtree: Subtree,
    tensors: Mapping[str, Tensor],
    saved: SavedModel,
) -> dict[str, Any]:
    """Rebuild the ``state_dict`` of ``reader`` around ``tensors``, as it was saved."""
    path = reader.path
    state: Any = OrderedDict(tensors)
    state._metadata = metadata = OrderedDict(
        (prefix[:-1], {"version": module._version})
        for prefix, module in subtree.modules.items()
    )
    for custom in view.custom_modules:
        inside = reader.contains(custom)
        if inside and saved.versions is not None and custom.base is nn.Module:
            version = saved.versions.get(custom.name, 1)
            metadata[custom.path[len(path) : -1]] = {"version": version}
    for custom in view.custom_modules:
        keys, inside = saved.keys.get(custom.name), reader.contains(custom)
        if keys is None or not (inside or custom.contains(reader)):
            continue
        moved = set()
        for key, own in keys.renamed.items():
            key, own = custom.path + key, custom.path + own
            if key.startswith(path) and own.startswith(path):
                moved.add(own)
                if (tensor := tensors.get(own[len(path) :])) is not None:
                    state[key[len(path) :]] = tensor
        for own in (custom.path + key for key in keys.omitted):
            if inside or own in moved:
                state.pop(own[len(path) :], None)
        for prefix, more in keys.metadata.items():
            prefix = custom.path + (prefix and f"{prefix}.")
            if prefix.startswith(path):
                metadata.setdefault(prefix[len(path) : -1], {}).update(more)
    state.update(
        (key[len(path) :], value)
        for key, value in saved.entries.items()
        if key.startswith(path)
    )
    return state  # type: ignore[no-any-return]


def call_load(
    reader: CustomModule, module: nn.Module, state: dict[str, Any]
) -> list[str]:
    """Give ``state`` to ``module``, and return the keys that it did not expect."""
    if not reader.loads_itself:
        result = nn.Module.load_state_dict(module, state, strict=False)
    elif _takes_strict(module.load_state_dict):
        result = module.load_state_dict(state, strict=False)
    else:
        result = module.load_state_dict(state)
    return list(getattr(result, "unexpected_keys", ()))


class OwnLoad:
    """Calls a model's code in the order of ``load_state_dict``."""

    def __init__(
        self,
        view: ModelView,
        layout: Layout,
        saved: SavedModel,
        resized: Mapping[str, Tensor],
    ) -> None:
        self._view, self._layout = view, layout
        self._saved, self._resized = saved, resized
        self.unread = dict(saved.entries)  # what no loading code has taken
        self.stopped: list[CustomModule] = []  # whose code needs whole weights
        self._has_all_keys = all(
            custom.name in saved.keys for custom in _outermost_editors(view)
        )

    def run(self) -> None:
        enclosing: list[CustomModule] = []
        done = None
        for custom in self._view.custom_modules:
            if done and done.contains(custom):
                continue
            while enclosing and not enclosing[-1].contains(custom):
                self._run_post_hooks(enclosing.pop())
            if custom.reads_state and self._load(custom):
                done = custom
                continue
            key = f"{custom.path}_extra_state"
            if key in self.unread and custom.overrides("set_extra_state"):
                custom.module.set_extra_state(self.unread.pop(key))
            enclosing.append(custom)
        while enclosing:
            self._run_post_hooks(enclosing.pop())

    def _load(self, reader: CustomModule) -> bool:
        """Run the module's loading code. Return False if sharding stopped it."""
        if not self._has_all_keys:
            self._learn_keys()
        subtree, path = Subtree(reader.module, self._layout), reader.path
        resized = {
            key[len(path) :]: tensor
            for key, tensor in self._resized.items()
            if key.startswith(path)
        }
        tensors = _copies(subtree, resized) | resized
        state = state_for(reader, self._view, subtree, tensors, self._saved)
        slots = _slots(subtree)
        load = partial(call_load, reader, reader.module, state)
        unexpected = self._attempt(reader, subtree, load)
        _put_back(slots)
        if unexpected is None:
            return False
        left = {path + key for key in unexpected}
        for key in [key for key in self.unread if key.startswith(path)]:
            if key not in left:
                del self.unread[key]
        return True

    def _learn_keys(self) -> None:
        """Ask the live model how it lists its tensors, if the checkpoint is silent."""
        live, saved = read_loaded(self._view, self._layout), self._saved
        saved.keys = live.keys | saved.keys
        saved.entries = by_path(self._view, live.entries) | saved.entries
        self._has_all_keys = True

    def _run_post_hooks(self, custom: CustomModule) -> None:
        if hooks := custom.post_hooks:
            subtree = Subtree(custom.module, self._layout)
            for hook in hooks:
                call = partial(hook, custom.module, _IncompatibleKeys([], []))
                self._attempt(custom, subtree, call)

    def _attempt(self, custom: CustomModule, subtree: Subtree, code: Any) -> Any:
        try:
            return subtree.run(code, collectives=True)
        except Exception as error:
            # Code may also fail on the shape or the absence of a sharded weight.
            if not (subtree.is_sharded or isinstance(error, NeedsWholeWeights)):
                raise
            self.stopped.append(custom)
            return None


def _outermost_editors(view: ModelView) -> Iterator[CustomModule]:
    outer = None
    for custom in view.custom_modules:
        if outer and outer.contains(custom):
            continue
        if custom.edits_state:
            yield (outer := custom)
        elif custom.overrides("_save_to_state_dict"):
            yield custom


def _takes_strict(method: Any) -> bool:
    return any(
        parameter.name == "strict" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(method).parameters.values()
    )


def _copies(subtree: Subtree, resized: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy the tensors, since loading code may keep them or clear a weight."""
    tensors = {
        key: tensor
        for key, tensor in subtree.tensors.items()
        if key not in resized and not is_lazy(tensor)
    }
    is_large = sum(map(local_bytes, tensors.values())) > _DEVICE_COPY_BYTES
    made: dict[int, Tensor] = {}
    for tensor in tensors.values():
        if id(tensor) in subtree.partitioned:
            made[id(tensor)] = tensor.detach()
        elif id(tensor) not in made:
            to_host = is_large and not isinstance(tensor, DTensor)
            device = "cpu" if to_host else tensor.device
            made[id(tensor)] = tensor.detach().to(device, copy=True)
    return {key: made[id(tensor)] for key, tensor in tensors.items()}


def _slots(subtree: Subtree) -> list[tuple[nn.Module, str, Tensor, Tensor]]:
    """Each plain weight and buffer, with its module, its key and its memory."""
    return [
        (module, key, tensor, tensor.detach())
        for module in subtree.modules.values()
        for key, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
        and type(tensor) in (Tensor, nn.Parameter, DTensor)
        and tensor.layout is torch.strided
        and id(tensor) not in subtree.partitioned
    ]


def _put_back(slots: list[tuple[nn.Module, str, Tensor, Tensor]]) -> None:
    """Where loading code replaced a weight, move its value into the one it replaced.

    The optimizer and the strategy refer to that one, and would not train the new one.
    """
    before = {id(tensor) for _, _, tensor, _ in slots}
    for module, key, old, memory in slots:
        if (new := module._buffers.get(key)) is not None:
            module._buffers[key] = new.to(memory.device)
        new = module._parameters.get(key)
        if new is None or type(new) is not type(old):
            continue
        if new is old:
            if storage_id(local_of(new)) == storage_id(local_of(memory)):
                continue
        elif id(new) in before:  # The code tied it to another.
            continue
        module._parameters[key] = old
        if isinstance(old, DTensor):
            old.copy_(new)
            for hook in strategy_hooks(module._load_state_dict_post_hooks):
                # FSDP2 has recorded the new tensor, so point it back at the old one.
                hook(module, _IncompatibleKeys([], []))
        elif (new.shape, new.dtype) == (memory.shape, memory.dtype):
            old.data = memory.copy_(new)
        else:
            old.data = new.detach().to(memory.device)
