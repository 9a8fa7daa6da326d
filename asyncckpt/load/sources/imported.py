"""Lists another tool's state_dicts under our names, and keeps them as they were.

The names serve whatever reads a checkpoint without a job. A load starts from the
state_dicts themselves, since only the live job can say what some of them mean.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct

from asyncckpt.errors import (
    DamagedCheckpointError,
    UnsupportedStateError,
    format_truncated,
    printable,
)
from asyncckpt.format import values
from asyncckpt.format.limits import MAX_METADATA_BYTES
from asyncckpt.format.pieces import Component, Kind
from asyncckpt.format.values import TensorRef
from asyncckpt.load.sources.builder import ManifestBuilder, ValuePacker
from asyncckpt.load.sources.contents import Contents, WholeTensor
from asyncckpt.load.sources.files import Blob
from asyncckpt.load.sources.state_dicts import (
    OptimizerState,
    StateDict,
    find_state_dicts,
    leaves,
    parse_optimizer,
    unwrapped_key,
)

# Begins the text that stands for an object which only its own code could build.
UNREAD = "<not unpickled> "
_LONGEST_NAME, _LONGEST_KEY = 1024, 4096
_STEP_KEYS = ("global_step", "global_steps", "step", "iteration", "iter_num")
# Elsewhere such a key may mean anything, such as a schedule's period.
_STEP_HOLDERS = ("train_state", "trainer", "state", "app", "meta", "progress", "extra")
_STEP_IN_NAME = re.compile(r"(?:checkpoint-|(?:global_)?step[-_]?|iter_)([0-9]{1,18})")


class Imported(Struct):
    """``Index.imported``: the state_dicts as their tool saved them."""

    state: Any  # encoded
    tensors: list[str]
    kinds: dict[str, str]
    notes: list[str]
    unreadable: dict[str, str] = {}
    # By component, or "metadata", the class of an object in it that was not unpickled.
    unread: dict[str, str] = {}


class ListedContents:
    def __init__(self, contents: Contents, number_of: Callable[[Any], Any]) -> None:
        """``number_of`` reads a tensor without dimensions, and leaves all else."""
        self._number_of = number_of
        self.listing, self._contents = ManifestBuilder(), contents
        self._state = _storable(contents.state)
        self._found = find_state_dicts(self._state, contents.kinds)
        self._notes = list(contents.notes)
        self._optimizers: list[OptimizerState] = []
        for kind, add in (
            ("model", self._add_model),
            ("optimizer", self._add_optimizer),
        ):
            for found in (each for each in self._found if each.kind == kind):
                add(found)
        for found in self._found:
            if found.name not in self.listing.components:
                self._add_object(found)
        self.metadata = self._small_metadata()

    def imported(self) -> Raw:
        listing, names = self.listing, list[str]()

        def take(ref: TensorRef, path: tuple[object, ...]) -> int:
            name = printable("/".join(map(str, path)))
            known = listing.names.get(ref)
            names.append(known or listing.add_tensor(name, ref, "value", ties=True))
            return len(names) - 1

        state, contents = values.encode(self._state, "state", take), self._contents
        found = {each.name: unread_in(each.value) for each in self._found}
        found["metadata"] = unread_in(self.metadata)
        unread = {name: cls for name, cls in found.items() if cls}
        notes = list(map(printable, self._notes))
        imported = Imported(
            state, names, contents.kinds, notes, contents.unreadable, unread
        )
        return Raw(msgspec.json.encode(imported))

    def _small_metadata(self) -> dict[str, Any]:
        """The reader's, and the plain values at the tree's top, such as an epoch."""
        listed = {key for each in self._found for key in each.path[:1] or each.value}
        plain = {key: value for key, value in self._state.items() if key not in listed}
        plain |= {
            each.name: self._number_of(each.value)
            for each in self._found
            if isinstance(each.value, TensorRef) and not each.value.shape
        }
        plain |= {k: self._number_of(v) for k, v in self._contents.metadata.items()}
        metadata: dict[str, Any] = _storable(plain, True)
        sizes = {
            key: len(msgspec.json.encode(values.encode({key: value}, "metadata")))
            for key, value in metadata.items()
        }
        left_out, room = [], MAX_METADATA_BYTES // 2  # The rest is for its framing.
        for key in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[key]) < 0:
                left_out.append(key)
                del metadata[key]
        if left_out:
            self._notes.append(
                f"Its {format_truncated(left_out)} is too large for metadata, and was "
                "left out."
            )
        return metadata

    def step(self, folder: str) -> int:
        """The recorded step, else the optimizer's count, else the folder's number."""
        if self._contents.step is not None:
            return self._contents.step
        holders = [each.value for each in self._found if each.name in _STEP_HOLDERS]
        for node in (self._state, *holders):
            for key in _STEP_KEYS if isinstance(node, dict) else ():
                if (step := _count(self._number_of(node.get(key)))) is not None:
                    return step
        states = (state for each in self._optimizers for state in each.state.values())
        # The first and the last weight, since either may be left out of some updates.
        counters = [state["step"] for state in states if "step" in state]
        ends = (*counters[:1], *counters[-1:])
        updates = max((_count(self._number_of(each)) or 0 for each in ends), default=0)
        numbered = int(match[1]) if (match := _STEP_IN_NAME.fullmatch(folder)) else 0
        if updates and numbered not in (0, updates):
            self._notes.append(
                f"It records no step, so {updates} is its optimizer's count. "
                f"The {numbered} in its name may count epochs, batches or skipped "
                "updates too."
            )
        return updates or numbered

    def _add_model(self, found: StateDict) -> None:
        extras: dict[str, dict[str, Any]] = {}
        for key, value in weights_of(found).items():
            if isinstance(value, TensorRef):
                kind: Kind = "weight" if "float" in value.dtype else "buffer"
                name = printable(f"{found.name}/{key}")
                self.listing.add_tensor(name, value, kind, ties=True)
            else:
                module, dot, own = key.rpartition(".")
                extras.setdefault(module + dot, {})[own] = value
        packer = ValuePacker(self.listing, found.name, ties=True)
        component = Component(
            "model", export=self._contents.exports.get(found.name, {})
        )
        self.listing.add_value(found.name, component, packer, value=packer.node(extras))

    def _add_optimizer(self, found: StateDict) -> None:
        name, saved = found.name, parse_optimizer(found.value, found.name)
        self._optimizers.append(saved)
        packer, groups = ValuePacker(self.listing, name, ties=True), []
        models = [each.name for each in self._found if each.kind == "model"]
        # accelerate numbers its models and its optimizers alike.
        models.sort(key=lambda model: model != name.replace("optimizer", "model"))
        rest = dict(saved.rest)
        for number, group in enumerate(saved.groups):
            params = []
            for at, param in enumerate(group.params):
                weights = (printable(f"{model}/{param}") for model in models)
                weight = next((w for w in weights if w in self.listing.refs), None)
                if type(param) is int or not weight:
                    own = f"group_{number}/param_{at}" if type(param) is int else param
                    weight = printable(f"{name}/{own}")
                params.append(weight)
                stem = f"{name}/{weight.removeprefix(f'{name}/')}"
                if others := self._add_state(stem, saved.state.get(param, {})):
                    rest[weight] = others
            options = packer.node(group.options, f"group_{number}")
            groups.append({"params": params, "options": options})
        value = {"family": None, "groups": groups, "added": packer.node(rest or None)}
        self.listing.add_value(name, Component("optimizer"), packer, value=value)

    def _add_state(self, stem: str, state: dict[str, Any]) -> dict[str, Any]:
        """List one weight's moments and counters, and return its other state."""
        others = {}
        for key, value in state.items():
            if key == "step" and type(value) is int and 0 <= value < 1 << 63:
                data = struct.pack("<q", value)
                value = WholeTensor("int64", (), Blob("", 0, len(data), None, data))
            if isinstance(value, TensorRef):
                kind: Kind = "moment" if value.shape else "counter"
                self.listing.add_tensor(
                    printable(f"{stem}/{key}"), value, kind, ties=True
                )
            else:
                others[key] = value
        return others

    def _add_object(self, found: StateDict) -> None:
        packer = ValuePacker(self.listing, found.name, ties=True)
        value = packer.node(found.value)
        self.listing.add_value(found.name, Component(found.kind), packer, value=value)


def weights_of(model: StateDict) -> dict[str, Any]:
    """Return a model's entries, under keys that no wrapper has left its name in."""
    what = f"its {model.name} is"
    entries = values.convert(model.value, dict[str, Any], what)
    unwrapped = {unwrapped_key(key): value for key, value in entries.items()}
    return unwrapped if len(unwrapped) == len(entries) else entries


def unread_in(value: Any) -> str | None:
    """Name the class of an object in ``value`` that was left unpickled, if any."""
    marks = (v for v in leaves(value) if type(v) is str and v.startswith(UNREAD))
    return next((mark.removeprefix(UNREAD) for mark in marks), None)


def _storable(value: Any, without_tensors: bool = False, path_length: int = 0) -> Any:
    """Copy ``value``, with a text in the place of each thing that we cannot store."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, TensorRef):
        if path_length > _LONGEST_NAME:
            raise DamagedCheckpointError(
                f"a tensor's name is over the limit of {_LONGEST_NAME:,} characters"
            )
        return f"{UNREAD}torch.Tensor" if without_tensors else value
    if isinstance(value, dict):
        copy = value.copy()
        copy.clear()
        if versions := getattr(value, "_metadata", None):  # of a model's modules
            copy._metadata = _storable(versions, True)  # type: ignore[attr-defined]
        for key, entry in value.items():
            if len(str(key := _storable(key, True))) > _LONGEST_KEY:
                raise DamagedCheckpointError(
                    f"a key is over the limit of {_LONGEST_KEY:,} characters"
                )
            copy[key] = _storable(entry, without_tensors, path_length + len(str(key)))
        return copy
    if type(value) in (list, tuple):
        return type(value)(
            _storable(entry, without_tensors, path_length) for entry in value
        )
    try:
        values.encode(value, "value")
    except UnsupportedStateError:
        return UNREAD + printable(
            str(getattr(value, "name", type(value).__name__))[:200]
        )
    return value


def _count(value: Any) -> int | None:
    is_number = type(value) in (int, float) and 0 <= value < 1 << 63
    return int(value) if is_number and value == int(value) else None
