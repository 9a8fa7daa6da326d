"""Live objects to pieces and values. Besides the copy, this is a save's stall."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from asyncckpt.errors import CheckpointError, UnsupportedStateError, UsageError
from asyncckpt.format.pieces import Component, Kind, Piece, State, TensorInfo
from asyncckpt.format.regions import whole
from asyncckpt.state import dtensor, rng
from asyncckpt.state.describe import describe
from asyncckpt.state.extras import extras_of
from asyncckpt.state.job import Job
from asyncckpt.state.optimizers import (
    Family,
    OptimizerView,
    SavedGroup,
    SavedOptimizer,
    options_of,
    state_name,
    type_name,
)
from asyncckpt.state.packing import Packer
from asyncckpt.state.params import DTYPE_NAMES, Holder, Param

_NUMBER = whole(())


def capture(job: Job, *, overlap: bool = False) -> State:
    """Freeze the Python values, and list the memory that is left to copy."""
    if job.is_accumulating:
        raise UsageError(
            "save was called in the middle of gradient accumulation, so a resumed run "
            "would lose the gradients so far. Save under "
            "`if accelerator.sync_gradients:`."
        )
    # The replay of a CUDA graph calls no hook, so no fence could hold that step back.
    groups = (g for view in job.optimizers.values() for g in view.inner.param_groups)
    overlap = overlap and not any(group.get("capturable") for group in groups)
    return _Capture(job, overlap).run()


def describe_models(job: Job) -> dict[str, dict[str, Any]]:
    """What an export needs, on rank 0. Only the first call for a model is slow."""
    return {
        name: {} if job.layout.rank else describe(m.root, name, m.weights + m.buffers)
        for name, m in job.models.items()
    }


class _Capture:
    def __init__(self, job: Job, overlap: bool) -> None:
        self._job, self._overlap = job, overlap
        self._state = State(job.strategy, job.tensor_parallel, job.layout.groups)
        self._numbers: dict[int, int] = {}

    def run(self) -> State:
        job, state = self._job, self._state
        # First, in case a user's state_dict draws random numbers.
        self._values(job.rng_name, Component("rng"), lambda: rng.capture(job.device))
        exports = describe_models(job)
        stepped = self._stepped() if self._overlap else set()
        for name, model in job.models.items():
            # No fence guards a model that no optimizer steps, such as an average.
            fenced = any(id(param) in stepped for param in model.weights)
            for param in model.weights:
                if param.stored_as is None:
                    self._add(param, "weight", fenced and not param.volatile)
            for param in model.buffers:
                self._add(param, "buffer")
            extras = partial(_all_extras, model.extras)
            self._values(
                name,
                Component("model", type(model.root).__name__, exports[name]),
                extras,
            )
        for name, view in job.optimizers.items():
            for param in job.foreign[name]:
                self._add(param, "weight")
            self._optimizer(name, view)
        for name, member in job.objects.items():
            component = Component(
                member.kind, type(member.obj).__name__, pace=member.pace
            )
            self._values(name, component, member.obj.state_dict)
        self._values(job.data_name, Component("data"), job.positions.state)
        if self._overlap:
            state.fence = partial(_fence, job)
        return state

    def _stepped(self) -> set[int]:
        holders = (h for view in self._job.optimizers.values() for h in view.holders)
        return {id(param) for holder in holders for param, _ in holder.members}

    def _source(self, tensor: Tensor) -> int:
        sources = self._state.sources
        number = self._numbers.setdefault(id(tensor), len(sources))
        if number == len(sources):
            sources.append(tensor)
        return number

    def _add(self, param: Param, kind: Kind, fenced: bool = False) -> None:
        data = param.data
        tensor = TensorInfo(
            param.name,
            DTYPE_NAMES[data.dtype],
            param.shape,
            kind,
            param.rule,
            param.aliases,
            param.used_as,
        )
        self._state.pieces.append(
            Piece(
                tensor, param.region, self._source(data), param.at, param.frozen, fenced
            )
        )
        if fenced:
            self._state.watched.append((param.name, data))
            live = param.live
            if param.viewed or (live is not data and dtensor.local_of(live) is data):
                self._state.watched.append((param.name, live))

    def _values(
        self, name: str, component: Component, read: Callable[[], object]
    ) -> None:
        packer = Packer(name, self._job, self._add)
        self._state.components[name] = component
        self._state.values[name] = packer.finish(packer.node(_asked(name, read)))

    def _optimizer(self, name: str, view: OptimizerView) -> None:
        packer = Packer(name, self._job, self._add)
        groups = [
            SavedGroup(names, packer.node(options_of(group), f"group_{index}"))
            for index, (names, group) in enumerate(
                zip(view.group_names(), view.inner.param_groups, strict=True)
            )
        ]
        family = view.family
        if family and self._elementwise(name, view, family):
            saved = SavedOptimizer(family.name, groups)
        else:
            labels = view.labels()
            state = _asked(name, partial(_labelled_state, view, labels))
            saved = SavedOptimizer(
                None, groups, labels, packer.node(state, kind="moment")
            )
        self._state.components[name] = Component("optimizer", type_name(view.inner))
        self._state.values[name] = packer.finish(saved)

    def _elementwise(self, name: str, view: OptimizerView, family: Family) -> bool:
        """Add the optimizer's state as pieces, if all of it is what its class keeps."""
        found = []
        for slot, holder in zip(view.slots, view.holders, strict=True):
            # `state` is a defaultdict, and a parameter without any must stay so.
            for key, value in slot.owner.state.get(slot.key, {}).items():
                if value is None:
                    continue
                data = None
                if key in family.moments and isinstance(value, Tensor):
                    data = _moment_memory(value, holder)
                elif key in family.counters:
                    data = _counter_memory(value)
                if data is None:
                    return False
                found.append((holder, key, value, data))
        pieces, overlap = self._state.pieces, self._overlap
        for holder, key, value, data in found:
            dtype, source = DTYPE_NAMES[data.dtype], self._source(data)
            is_moment = key in family.moments
            for param, at in holder.members:
                region, scattered = param.region, param.scattered
                if scattered and not region.numel:
                    continue
                full_name = state_name(name, param.name, key)
                if is_moment:
                    tensor = TensorInfo(
                        full_name, dtype, param.shape, "moment", param.rule
                    )
                else:
                    tensor, region, at = (
                        TensorInfo(full_name, dtype, (), "counter"),
                        _NUMBER,
                        0,
                    )
                pieces.append(
                    Piece(
                        tensor,
                        region,
                        source,
                        at,
                        False,
                        overlap,
                        scattered,
                        param.announces,
                    )
                )
            if overlap and holder.members and isinstance(value, Tensor):
                self._state.watched.append(
                    (state_name(name, holder.members[0][0].name, key), value)
                )
        return True


def _moment_memory(value: Tensor, holder: Holder) -> Tensor | None:
    if holder.like is not None:
        return dtensor.local_like(value, holder.like)
    fits = type(value) is Tensor and value.shape == (holder.members[0][0].region.numel,)
    return value if fits else None


def _counter_memory(value: object) -> Tensor | None:
    if type(value) is int:
        return torch.tensor(value, device="cpu")
    return value if type(value) is Tensor and not value.ndim else None


def _all_extras(modules: dict[str, nn.Module]) -> dict[str, dict[str, Any]]:
    found = {prefix: extras_of(module) for prefix, module in modules.items()}
    return {prefix: entries for prefix, entries in found.items() if entries}


def _labelled_state(view: OptimizerView, labels: list[str]) -> dict[str, Any]:
    """An unknown optimizer's ``state_dict``, with labels in place of positions."""
    if any(slot.owner is not view.inner for slot in view.slots):
        raise UnsupportedStateError(
            f"asyncckpt cannot checkpoint {type_name(view.inner)} under partial "
            "offload. Set the offload ratio to 1, or use DeepSpeedCPUAdam."
        )
    # What it noted of weights that DeepSpeed or FSDP replaced would break state_dict.
    state = getattr(view.inner, "state", {})
    stepped = {id(slot.key) for slot in view.slots}
    strays = [
        key
        for key in state
        if isinstance(key, Tensor)
        and id(key) not in stepped
        and (view.keeps_tensors or not state[key])
    ]
    hidden = {key: state.pop(key) for key in strays}
    try:
        with view.attached():
            state_dict = dict(view.inner.state_dict())
    finally:
        state.update(hidden)
    try:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        rest = dict(state_dict["state"])
        by_label = {
            label: rest.pop(key)
            for label, key in zip(labels, keys, strict=True)
            if key in rest
        }
    except (KeyError, TypeError, ValueError):  # not laid out as torch's own are
        return {"": {"whole": state_dict}}
    del state_dict["param_groups"]
    return {**by_label, "": {"rest": {**state_dict, "state": rest}}}


def _asked(name: str, read: Callable[[], object]) -> object:
    try:
        return read()
    except CheckpointError:
        raise
    except Exception as error:
        raise UnsupportedStateError(
            f"The state_dict of {name} raised {error!r}, so nothing was saved."
        ) from error


def _fence(job: Job, wait: Callable[[], None]) -> Callable[[], None]:
    owners = {id(s.owner): s.owner for v in job.optimizers.values() for s in v.slots}
    hooks = [
        owner.register_step_pre_hook(lambda *_: wait()) for owner in owners.values()
    ]

    def lift() -> None:
        for hook in hooks:
            hook.remove()

    return lift
