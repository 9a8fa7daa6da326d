"""Tells the models, optimizers and schedulers in a tree of state_dicts by form."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from asyncckpt.errors import DamagedCheckpointError, printable
from asyncckpt.format.trees import Path
from asyncckpt.format.values import TensorRef

EXTRA_STATE = "_extra_state"
_DEEPEST, _LONGEST_LIST, _MOST = 4, 256, 1024
_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "module", "model_state")
_SCHEDULER_KEYS = ("last_batch_iteration", "_schedulers", "base_lrs", "num_bad_epochs")
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)


@dataclass(eq=False)
class StateDict:
    """What one object saved. Its ``path`` may lead to a dict that holds others too."""

    path: Path
    kind: str
    value: Any
    name: str = ""  # of the component that it is listed as

    @property
    def label(self) -> Path:
        """Its path, without the keys that only say what kind of object it is."""
        usual = _MODEL_KEYS if self.kind == "model" else (self.kind,)
        return tuple(key for key in self.path if key not in usual)


@dataclass
class OptimizerGroup:
    params: list[str | int]  # names, or else positions
    options: dict[str, Any]


@dataclass
class OptimizerState:
    """An optimizer's ``state_dict``, whichever form it had."""

    groups: list[OptimizerGroup]
    state: dict[str | int, dict[str, Any]]
    is_flat: bool = False
    rest: dict[str, Any] = field(default_factory=dict)  # its other top-level entries
    # If the names are torch's `param_names`, which need not be a model's keys.
    by_position: OptimizerState | None = None

    @property
    def is_positional(self) -> bool:
        return any(type(p) is int for group in self.groups for p in group.params)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, (TensorRef, torch.Tensor) if torch else TensorRef)


def unwrapped_key(key: str) -> str:
    """Remove the traces of torch's wrappers, which no name of ours has."""
    return _WRAPPERS.sub("", key) if "_mod" in key else key


def find_state_dicts(tree: dict[Any, Any], kinds: Mapping[str, str]) -> list[StateDict]:
    """List and name all that ``tree`` holds, but for its top-level Python values."""
    found = [
        StateDict((key,), kinds[key], tree[key], key) for key in tree if key in kinds
    ]
    rest = {key: value for key, value in tree.items() if key not in kinds}
    recognised = list(islice(search(rest), _MOST + 1))
    rest = _without(rest, {each.path: each.value for each in recognised})
    if len(found) + len(recognised) + sum(map(_is_object, rest.values())) > _MOST:
        raise DamagedCheckpointError(f"it is over the limit of {_MOST:,} state_dicts")
    taken = {each.name for each in found}
    for kind in dict.fromkeys(each.kind for each in recognised):
        alike = [each for each in recognised if each.kind == kind]
        usual = [each for each in alike if _is_main(each, alike)]
        if kind not in taken and 1 in (len(alike), len(usual)):
            (usual or alike)[0].name = free_name(kind, taken)
    for each in recognised:
        each.name = each.name or free_name(_text(each.path) or each.kind, taken)
    return [
        *found,
        *recognised,
        *(
            StateDict((key,), "object", value, free_name(_text((key,)), taken))
            for key, value in rest.items()
            if _is_object(value)
        ),
    ]


def search(node: Any, path: Path = ()) -> Iterator[StateDict]:
    """Yield the models, optimizers, schedulers and scalers in ``node``."""
    entries: dict[Any, Any] = {}
    if isinstance(node, list) and len(node) <= _LONGEST_LIST:
        entries = dict(enumerate(node))
    elif isinstance(node, dict):
        if kind := _kind_of(node):
            yield StateDict(path, kind, node)
            return
        if weights := _weights_in(node, path):
            yield StateDict(path, "model", weights)
        entries = {key: value for key, value in node.items() if key not in weights}
    for key, value in entries.items() if len(path) < _DEEPEST else ():
        yield from search(value, (*path, key))


def has_tensors(value: Any) -> bool:
    return any(map(is_tensor, leaves(value)))


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def parse_optimizer(value: Any, name: str) -> OptimizerState:
    if isinstance(value, dict) and _is_flat_optimizer(value):
        return _unflattened(value)
    if not (isinstance(value, dict) and _is_nested_optimizer(value)):
        raise DamagedCheckpointError(f"its {name} is no optimizer's state_dict")
    found = _nested(value, name, [group["params"] for group in value["param_groups"]])
    names = [group.get("param_names") for group in value["param_groups"]]
    if found.is_positional and all(_is_list_of(each, str) for each in names):
        sizes = [len(group.params) for group in found.groups]
        distinct = {unwrapped_key(param) for each in names for param in each}
        if list(map(len, names)) == sizes and len(distinct) == sum(sizes):
            return replace(_nested(value, name, names), by_position=found)
    return found


def _nested(value: dict[str, Any], name: str, labels: list[Any]) -> OptimizerState:
    """``labels`` has, for each group, what to call its parameters."""
    groups, state, saved = [], {}, dict(value.get("state", {}))
    for group, listed in zip(value["param_groups"], labels, strict=True):
        params = [unwrapped_key(p) if type(p) is str else p for p in listed]
        for param, key in zip(params, group["params"], strict=True):
            # DCP turns every key into text.
            if found := saved.pop(key, None) or saved.pop(str(key), None):
                state[param] = found
        options = {k: v for k, v in group.items() if k not in ("params", "param_names")}
        groups.append(OptimizerGroup(params, options))
    if not all(isinstance(each, dict) for each in state.values()):
        raise DamagedCheckpointError(f"the state of its {name} is malformed")
    rest = {k: v for k, v in value.items() if k not in ("state", "param_groups")}
    if loose := {key: each for key, each in saved.items() if each != {}}:
        rest["state"] = loose
    return OptimizerState(groups, state, rest=rest)


def _unflattened(value: dict[str, Any]) -> OptimizerState:
    """Read ``state.<weight>.<key>`` and ``param_groups.<weight>.<option>``."""
    options: dict[str, dict[str, Any]] = {}
    for key, entry in value.items():
        if key.startswith("param_groups."):
            param, _, option = key.removeprefix("param_groups.").rpartition(".")
            options.setdefault(param, {})[option] = entry
    state: dict[str | int, dict[str, Any]] = {}
    for key, entry in value.items():
        if key.startswith("state."):
            param = rest = key.removeprefix("state.")
            while param and param not in options:
                param = param.rpartition(".")[0]
            param = param or rest.rpartition(".")[0]
            state.setdefault(unwrapped_key(param), {})[rest[len(param) + 1 :]] = entry
    groups: dict[str, OptimizerGroup] = {}
    for param, found in options.items():
        found.pop("param_names", None)
        # This form does not say which weights shared a group, so equal options do.
        plain = {k: "tensor" if is_tensor(v) else repr(v) for k, v in found.items()}
        identity = param if "tensor" in plain.values() else repr(sorted(plain.items()))
        group = groups.setdefault(identity, OptimizerGroup([], found))
        group.params.append(unwrapped_key(param))
    return OptimizerState(list(groups.values()), state, is_flat=True)


def _kind_of(node: dict[Any, Any]) -> str:
    if _is_nested_optimizer(node) or _is_flat_optimizer(node):
        return "optimizer"
    # A scheduler holds no weights, though a dict beside them may have such a key.
    if any(key in node for key in _SCHEDULER_KEYS) and not any(
        is_tensor(leaf) and leaf.shape[1:] for leaf in leaves(node)
    ):
        return "scheduler"
    return "scaler" if "scale" in node and "_growth_tracker" in node else ""


def _is_nested_optimizer(node: dict[Any, Any]) -> bool:
    groups = node.get("param_groups")
    return (
        _is_list_of(groups, dict)
        and isinstance(node.get("state", {}), dict)
        and any(
            all(_is_list_of(group.get("params"), cls) for group in groups or ())
            for cls in (str, int)
        )
    )


def _is_flat_optimizer(node: dict[Any, Any]) -> bool:
    heads = ("state.", "param_groups.")
    return all(type(key) is str and key.startswith(heads) for key in node) and any(
        key.startswith(heads[1]) for key in node
    )


def _is_list_of(value: Any, cls: type) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(v, cls) for v in value)


def _weights_in(node: dict[Any, Any], path: Path) -> dict[str, Any]:
    """Return the entries that are a model's. torchtitan has others beside them."""
    tensors = {k: v for k, v in node.items() if type(k) is str and is_tensor(v)}
    if not tensors:
        return {}
    if path[-1:] and path[-1] in _MODEL_KEYS and all(type(key) is str for key in node):
        return node
    entries = {
        key: value
        for key, value in node.items()
        if key in tensors or (type(key) is str and key.endswith(EXTRA_STATE))
    }
    has_weight = any(t.shape and "float" in str(t.dtype) for t in tensors.values())
    is_model = any("." in key for key in tensors) or len(entries) == len(node)
    entries = node if len(entries) == len(node) else entries  # with its `_metadata`
    return entries if has_weight and is_model else {}


def _is_object(value: Any) -> bool:
    return isinstance(value, dict) or has_tensors(value)


def _is_main(found: StateDict, alike: list[StateDict]) -> bool:
    """Whether it has a usual key, and the others lie beside it. An average may too."""
    parent = found.path[:-1]
    is_usual = not found.path or found.path[-1] not in found.label
    return is_usual and all(each.path[: len(parent)] == parent for each in alike)


def _without(node: Any, taken: dict[Path, Any]) -> dict[Any, Any]:
    """Return ``node`` without the entries at those paths, or what only led there."""
    below: dict[Any, dict[Path, Any]] = {}
    for path in filter(None, taken):
        below.setdefault(path[0], {})[path[1:]] = taken[path]
    entries = enumerate(node) if isinstance(node, list) else node.items()
    left = {key: value for key, value in entries if key not in taken.get((), ())}
    left |= {key: _without(left[key], paths) for key, paths in below.items()}
    return {key: value for key, value in left.items() if key not in below or value}


def _text(path: Path) -> str:
    return printable(".".join(map(str, path))).replace("/", ".")


def free_name(stem: str, taken: set[str]) -> str:
    name, count = stem, 0
    while not name or name in taken:
        count += 1
        name = f"{stem}_{count}"
    taken.add(name)
    return name
