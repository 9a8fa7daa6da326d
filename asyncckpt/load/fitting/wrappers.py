"""Builds the ``state_dict`` of a user's object, which may wrap models and optimizers.

It gets what was saved under its name. Wherever its own ``state_dict`` has a model, an
optimizer or a scheduler, it gets the checkpoint's, in the form that it has itself.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from asyncckpt.errors import format_truncated
from asyncckpt.format.pieces import Kind
from asyncckpt.format.trees import Path
from asyncckpt.format.values import TensorRef
from asyncckpt.load.fitting.fit import Fit
from asyncckpt.load.fitting.models import keys_of, model_entries
from asyncckpt.load.fitting.optimizers import have_alike_options, options_in
from asyncckpt.load.fitting.overlay import overlaid, unlike_scheduler
from asyncckpt.load.fitting.params import BY_POSITION, LiveParam, pair_params
from asyncckpt.load.sources.state_dicts import (
    OptimizerState,
    StateDict,
    has_tensors,
    leaves,
    parse_optimizer,
    search,
    unwrapped_key,
)
from asyncckpt.state.extras import view_of
from asyncckpt.state.held import Held
from asyncckpt.state.models import ModelView, view_model
from asyncckpt.state.restore.models import MISSING
from asyncckpt.state.sources import Member
from asyncckpt.strategies.layout import Layout

_ABSENT = object()


class ObjectFit:
    def __init__(self, fit: Fit, member: Member, live: Any) -> None:
        self._fit, self._member, self._name, self._live = fit, member, member.name, live
        self._held = Held(member.obj, fit.job.layout)
        self.kinds: dict[TensorRef, Kind] = {}

    def state(self) -> Any:
        """Return None if the checkpoint has nothing for it, or it is refused."""
        fit, name = self._fit, self._name
        own = fit.tree.get(name, _ABSENT)
        parts = [part for part in search(self._live, (name,)) if self._is_held(part)]
        if not parts:
            return self._whole(own)
        filled = {part.path: (part, self._part(part)) for part in parts}
        lacking = [part for part, value in filled.values() if value is None]
        if name in fit.refused or len(lacking) == len(parts):
            return None
        if lacking:
            what = (
                f"the {lacking[0].kind} in {name} (put the bare objects in the mapping)"
            )
            fit.refuse(name, MISSING, what)
            return None
        paths = [(name,)]
        if own is _ABSENT and self._is_at_top(parts):
            # The file is this object's state_dict, or one with its keys among others.
            own = {key: fit.tree[key] for key in self._live if key in fit.tree}
            paths = [(key,) for key in own]
        fit.taken |= {f.name: f for f in fit.found if f.path in paths}
        kept: list[str] = []
        state = self._merged(self._live, own, (name,), filled, kept)
        if kept:
            fit.notes.append(
                f"The checkpoint has no {format_truncated(kept)}, so that is unchanged."
            )
        return state

    def _is_at_top(self, parts: list[StateDict]) -> bool:
        saved = {(each.path, each.kind) for each in self._fit.found}
        found = ((part.path[1:], part.kind) for part in parts if part.path[1:])
        return isinstance(self._live, dict) and not saved.isdisjoint(found)

    def _is_held(self, part: StateDict) -> bool:
        """Whether it is a module's, and not some other dict of tensors."""
        if part.kind != "model":
            return True
        tensors = [each for each in part.value.values() if isinstance(each, Tensor)]
        return bool(self._held.modules) or any(
            hasattr(t, "placements") for t in tensors
        )

    def _whole(self, own: Any) -> Any:
        """Return the state for an object that wraps nothing known."""
        fit, name = self._fit, self._name
        if own is _ABSENT:
            found = next((f for f in fit.found if f.name == name), None)
            if found is None:
                return None
            own, fit.taken[name] = found.value, found
        fit.taken |= {f.name: f for f in fit.found if f.path[:1] == (name,)}
        return overlaid(self._live, own)

    def _merged(
        self,
        live: Any,
        saved: Any,
        path: Path,
        filled: dict[Path, tuple[StateDict, Any]],
        kept: list[str],
    ) -> Any:
        """Put the ``filled`` parts among the saved values, in the live arrangement."""
        part, value = filled.get(path, (None, {}))
        if part and len(part.value) == len(live):
            return value
        if not any(inner[: len(path)] == path for inner in filled):
            if saved is not _ABSENT:
                return overlaid(live, saved)
            kept.append("/".join(map(str, path)))
            return _ABSENT if has_tensors(live) else live
        ours, theirs = _entries(live), _entries(saved)
        merged = {
            key: self._merged(
                each, theirs.get(key, _ABSENT), (*path, key), filled, kept
            )
            for key, each in ours.items()
            if not (part and key in part.value)
        }
        # These it gained as it ran. Any other stage's weights are not among them.
        others = [f for f in self._fit.found if f.kind != "object"]
        merged |= {
            key: each
            for key, each in theirs.items()
            if key not in ours
            and isinstance(live, dict)
            and not any(_covers(found, (*path, key)) for found in others)
        }
        merged = value | {k: each for k, each in merged.items() if each is not _ABSENT}
        return list(merged.values()) if isinstance(live, list) else merged

    def _part(self, live: StateDict) -> Any:
        fit, name, number = self._fit, self._name, self._member.part
        optimizer = (
            parse_optimizer(live.value, name) if live.kind == "optimizer" else None
        )
        listed = (
            (p for g in optimizer.groups for p in g.params) if optimizer else live.value
        )
        keys = [unwrapped_key(key) for key in listed if type(key) is str]
        found = next(
            (f for f in fit.found if (f.path, f.kind) == (live.path, live.kind)), None
        )
        if found:
            fit.taken[found.name] = found
        elif not (found := fit.choose(name, live.kind, keys, number)):
            return None
        if live.kind == "model":
            return self._model(live, found, keys)
        if optimizer:
            return self._optimizer(live, optimizer, found)
        state = overlaid(live.value, found.value)
        if live.kind == "scheduler" and (unlike := _unlike(live.value, state)):
            what = f"only one of the two schedulers of {name} has {unlike}"
            fit.refuse(name, "Types differ", what)
        return state

    def _model(self, live: StateDict, found: StateDict, keys: list[str]) -> Any:
        fit, name = self._fit, self._name
        entries = model_entries(fit, found, name, keys, self._view_of(keys))
        state = {
            k: entries[own] for k in live.value if (own := unwrapped_key(k)) in entries
        }
        tied = {view: state[k] for k in state if (view := view_of(live.value[k]))}
        for key, value in live.value.items():
            if key not in state and (view := view_of(value)) in tied and value.numel():
                state[key] = tied[view]
            elif key not in state and [*leaves(value)]:
                shape = f" {list(value.shape)}" if isinstance(value, Tensor) else ""
                fit.misfits[MISSING].append(f"{name}/{key}{shape}")
            elif isinstance(state.get(key), TensorRef) and isinstance(value, Tensor):
                self._check_shape(state, key, value)
        self.kinds |= {t: "weight" for t in state.values() if isinstance(t, TensorRef)}
        return state

    def _check_shape(self, state: dict[str, Any], key: str, live: Tensor) -> None:
        if state[key].shape != live.shape and self._held.weight_of(live) is not None:
            self._fit.misfits["Shapes differ"].append(
                f"{self._name}/{key} is {list(state[key].shape)} in the checkpoint, "
                f"{list(live.shape)} here"
            )
            self._fit.account_for(state.pop(key))

    def _view_of(self, keys: list[str]) -> ModelView | None:
        """Return the held module whose keys these are, if there is one."""
        layout = self._fit.job.layout
        for module in self._held.modules:
            view = view_model(self._name, module, Layout(layout.rank, layout.ranks))
            if (own := keys_of(view)) and own <= {*keys} and 2 * len(own) > len(keys):
                return view
        return None

    def _optimizer(
        self, part: StateDict, live: OptimizerState, found: StateDict
    ) -> Any:
        fit, name = self._fit, self._name
        saved, live = fit.optimizer(found), live.by_position or live
        if live.is_positional:
            saved = saved.by_position or saved
        if live.is_positional != saved.is_positional and (
            live.is_positional or live.is_flat
        ):
            what = f"the optimizer in {name}. Put the optimizer itself in the mapping"
            fit.refuse(name, BY_POSITION, what)
            return None
        ours, theirs = options_in(live), options_in(saved)
        if not have_alike_options(ours, theirs):
            what = format_truncated(sorted(ours ^ theirs))
            fit.refuse(name, "Types differ", f"only one optimizer of {name} has {what}")
            return None
        groups = [[self._param(live, p) for p in group.params] for group in live.groups]
        paired = pair_params(fit, name, saved, groups)
        if paired is None:
            fit.account_for(found.value)
            return None
        state: dict[str | int, dict[str, Any]] = {}
        options = []
        for group in live.groups:
            own = {p: paired[str(p)] for p in group.params if str(p) in paired}
            fit.misfits[MISSING] += (
                f"the state of {name} for {param}"
                for param in group.params
                if param not in own and param in live.state
            )
            state |= {param: each.state for param, each in own.items() if each.state}
            first = next(
                (saved.groups[each.group].options for each in own.values()), {}
            )
            options.append(group.options | first)
        for param, found_state in state.items():
            if param in live.state and live.state[param].keys() - found_state.keys():
                now, then = map(format_truncated, (live.state[param], found_state))
                what = f"the optimizer in {name} keeps {now}, the saved one {then}"
                fit.refuse(name, "Types differ", what)
                return None
        tensors = (t for t in leaves(state) if isinstance(t, TensorRef))
        self.kinds |= {tensor: "moment" for tensor in tensors if tensor.shape}
        pairs = list(zip(live.groups, options, strict=True))
        if live.is_flat:
            flat = {f"state.{p}.{k}": v for p, s in state.items() for k, v in s.items()}
            return flat | {
                f"param_groups.{param}.{key}": value
                for group, found_options in pairs
                for param in group.params
                for key, value in found_options.items()
            }
        groups_now = zip(part.value["param_groups"], options, strict=True)
        return saved.rest | {
            "state": saved.rest.get("state", {}) | state,
            "param_groups": [group | each for group, each in groups_now],
        }

    def _param(self, live: OptimizerState, param: str | int) -> LiveParam:
        tensors = [
            t for t in live.state.get(param, {}).values() if isinstance(t, Tensor)
        ]
        shapes = {tuple(tensor.shape) for tensor in tensors if tensor.ndim}
        return LiveParam(
            str(param),
            [str(param)],
            shapes.pop() if len(shapes) == 1 else None,
            param in live.state or not live.state,
            self._fit.steps.get(f"{self._name}/{param}"),
        )


def _covers(found: StateDict, path: Path) -> bool:
    """Whether ``path`` leads to this state_dict, or is one of its entries."""
    is_entry = found.path == path[:-1] and path[-1] in found.value
    return is_entry or found.path[: len(path)] == path


def _entries(node: Any) -> dict[Any, Any]:
    if isinstance(node, list):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _unlike(live: dict[str, Any], saved: dict[str, Any]) -> str:
    if keys := unlike_scheduler(live, saved):
        return format_truncated(keys)
    rates = [each.get("base_lrs") for each in (live, saved)]
    counts = [len(each) for each in rates if isinstance(each, list)]
    return f"{counts[0]} groups" if len({*counts}) > 1 else ""
