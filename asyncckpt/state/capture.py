"""Turns live objects into pieces and values, as part of a save's stall."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace
from torch import Tensor
from torch.distributed.tensor import DTensor

from asyncckpt import rng, strategies
from asyncckpt.data import stateful_loaders
from asyncckpt.errors import CheckpointError, UnsupportedStateError, UsageError
from asyncckpt.format.pieces import Component, Kind, Piece, State, TensorInfo
from asyncckpt.state import moments
from asyncckpt.state.exports import describe_job
from asyncckpt.state.extras import Extras, read_extras, warn_of_skipped_code
from asyncckpt.state.held import Held
from asyncckpt.state.job import Job
from asyncckpt.state.launch import is_scheduler, without_anneal_func
from asyncckpt.state.models import ModelView, digest_of_names
from asyncckpt.state.optimizer_code import (
    additions,
    hooked_state_dict,
    labelled_state,
    state_dict_of,
)
from asyncckpt.state.packing import Packed, Packer, details_of
from asyncckpt.state.parts import drop_repeats
from asyncckpt.state.sources import Member, is_container
from asyncckpt.strategies.layout import (
    DTYPE_NAMES,
    Param,
    lazy_error,
)
from asyncckpt.strategies.optimizers import (
    OptimizerView,
    SavedGroup,
    SavedOptimizer,
    options_of,
    tensor_options,
    type_name,
)

_T = TypeVar("_T")


def capture(
    job: Job, *, overlap: bool = False, per_rank_names: Container[str] = ()
) -> State:
    """Freeze the Python values, and list the memory that is left to copy.

    Each rank stores its own copy of the replicated weights named in ``per_rank_names``.
    """
    if job.is_accumulating:
        raise UsageError(
            "save was called in the middle of gradient accumulation, so a resumed run "
            "would lose the gradients so far. Save under "
            "`if accelerator.sync_gradients:`."
        )
    job.launch.is_over = True
    random = rng.capture(job.device)
    # A state_dict may draw random numbers, and a save must not change the run.
    with rng.unchanged(job.device, random):
        extras = [
            _call_state_dict(view.name, partial(read_extras, view, job.layout))
            for view in job.models
        ]
        if any(found.replaced_tensors for found in extras):
            job = job.again()
        if job.layout.lazy:
            raise lazy_error(job.layout.lazy[0])
        return _Capture(job, overlap, per_rank_names).run(random, extras)


def expected_state(
    job: Job, *, overlap: bool = False, per_rank_names: Container[str] = ()
) -> State | None:
    """Foresee the tensors that `capture` will list once the optimizers have stepped.

    It calls no ``state_dict``, so it lacks the tensors that only those return. Weights
    stand in for moments that do not exist yet, so it serves only for planning.
    """
    if job.layout.lazy or not all(view.family for view in job.optimizers):
        return None
    return _Capture(job, overlap, per_rank_names).foresee()


class _Capture:
    def __init__(self, job: Job, overlap: bool, per_rank_names: Container[str]) -> None:
        # The replay of a CUDA graph calls no hook, so no fence could hold it back.
        groups = (g for view in job.optimizers for g in view.inner.param_groups)
        overlap = overlap and not any(group.get("capturable") for group in groups)
        self._job, self._overlap, self._per_rank_names = job, overlap, per_rank_names
        self._state = State(job.strategy, job.tensor_parallel, job.layout.groups)
        self._numbers: dict[int, int] = {}
        holders = (h for view in job.optimizers if overlap for h in view.holders)
        self._stepped = {id(param) for h in holders for param, _ in h.members}
        self._exports = describe_job(job)
        self._parts: dict[str, list[tuple[Packed, str]]] = defaultdict(list)
        self._taken: dict[str, set[str]] = defaultdict(set)

    def run(self, random: dict[str, Any], extras: list[Extras]) -> State:
        job, state = self._job, self._state
        self._values(job.rng_name, Component("rng"), lambda: random)
        for model, found in zip(job.models, extras, strict=True):
            self._weights(model)
            self._model_values(model, found)
        for view in job.optimizers:
            self._foreign_weights(view)
            self._optimizer(view)
        for member in job.objects:
            self._object(member)
        self._values(job.data_name, Component("data"), job.positions.state)
        for name, ((first, _), *others) in self._parts.items():
            if others:
                first.parts = [replace(packed, type=cls) for packed, cls in others]
            if job.has_parts:
                first.type = state.components[name].type
            state.values[name] = msgspec.json.encode(first)
        if job.has_parts:
            state.has_parts = True
            drop_repeats(state)
        state.has_parts |= any(is_container(member.obj) for member in job.objects)
        return state

    def foresee(self) -> State | None:
        for model in self._job.models:
            self._weights(model)
        for view in self._job.optimizers:
            self._foreign_weights(view)
            if not self._elementwise(view, moments.foresee_state(view)):
                return None
        return self._state

    def _weights(self, model: ModelView) -> None:
        # No fence guards a model that no optimizer steps, such as an average.
        fenced = self._overlap and not self._stepped.isdisjoint(map(id, model.weights))
        wrapped = {p for p in model.wrapped if not isinstance(p.live, DTensor)}
        layout = self._job.layout
        has_peers = len(layout.ranks) > 1
        for param in model.weights:
            if param.duplicate:
                self._state.duplicates += (param.name, *param.aliases)
            if param.stored_as is not None or param.duplicate:
                continue
            if has_peers and layout.is_replicated(param.rule):
                if param.volatile or param.name in self._per_rank_names:
                    # Each rank's forward pass changes its copy, as it does a buffer.
                    param.rule = None  # Its optimizer state may differ by rank too.
                    self._add(param, "buffer")
                    pieces = self._state.pieces
                    pieces[-1] = replace(pieces[-1], is_weight=True)
                    continue
                if param.data is param.live or param in wrapped:
                    self._state.replicas.append((param.name, param.data))
            self._add(param, "weight", fenced and not (param.volatile or param.inner))
        for param in model.buffers:
            self._add(param, "buffer")

    def _foreign_weights(self, view: OptimizerView) -> None:
        for param in () if view.part else self._job.foreign[view.name]:
            self._add(param, "weight")

    def _model_values(self, model: ModelView, extras: Extras) -> None:
        for custom in (*extras.skipped, *model.blocked):
            if custom.edits_state:
                warn_of_skipped_code(f"A sharded {type(custom.module).__name__}")
        packer = self._packer(model.name)
        entries = packer.node(extras.entries)
        parts = (view for view in self._job.models if view.name == model.name)
        weights = [param for view in parts for param in view.weights]
        packed = packer.finish(entries, details_of(model, weights, extras, packer))
        if self._job.has_parts:
            packed.weights = digest_of_names(model)
        component = Component("model", type(model.root).__name__)
        self._finish(model.name, component, packer, packed)

    def _object(self, member: Member) -> None:
        name, obj, job = member.name, member.obj, self._job
        state_dict = _call_state_dict(name, obj.state_dict)
        if is_scheduler(obj):
            state_dict = without_anneal_func(state_dict)
        packer = self._packer(name, Held(obj, job.layout))
        packed = packer.finish(packer.node(state_dict))
        if is_scheduler(obj):
            packed.details = job.launch.of_scheduler(obj)
            if job.has_parts and (view := job.optimizer_of(obj)):
                packed.optimizer = view.part
        elif stateful_loaders.is_loader(obj):
            packed.details = stateful_loaders.shape_of(obj)
        self._state.replicas += [
            (param.name, param.data)
            for param, kind in packer.found
            if kind == "weight" and param.rule
        ]
        component = Component(member.kind, type(obj).__name__, pace=member.pace)
        self._finish(name, component, packer, packed)

    def _packer(self, name: str, held: Held | None = None) -> Packer:
        return Packer(name, self._job, self._taken[name], held, self._per_rank_names)

    def _finish(
        self,
        name: str,
        component: Component,
        packer: Packer,
        packed: Packed,
        private: bool = False,
    ) -> None:
        """Add one object's values and the tensors among them."""
        for param, kind in packer.found:
            self._add(param, kind, private=private)
        export = self._exports.get(name, {})
        self._state.components.setdefault(name, replace(component, export=export))
        self._parts[name].append((packed, component.type))

    def _add(
        self, param: Param, kind: Kind, fenced: bool = False, private: bool = False
    ) -> None:
        state, data = self._state, param.data
        tensor = TensorInfo(
            param.name,
            DTYPE_NAMES[data.dtype],
            param.shape,
            kind,
            param.rule,
            param.aliases,
            param.used_as,
            inner=param.inner,
        )
        source = self._numbers.setdefault(id(data), len(state.sources))
        if source == len(state.sources):
            state.sources.append(data)
        state.pieces.append(
            Piece(
                tensor,
                param.region,
                source,
                param.at,
                param.frozen,
                fenced,
                private=private,
            )
        )
        if fenced:
            state.watched.append((param.name, data))
            live = param.live
            if param.viewed or (live is not data and strategies.local_of(live) is data):
                state.watched.append((param.name, live))

    def _values(
        self, name: str, component: Component, read: Callable[[], object]
    ) -> None:
        packer = self._packer(name)
        packed = packer.finish(packer.node(_call_state_dict(name, read)))
        self._finish(name, component, packer, packed, private=True)

    def _optimizer(self, view: OptimizerView) -> None:
        name, family, is_private = view.name, view.family, False
        packer = self._packer(name)
        state_dict = _call_state_dict(
            name, partial(hooked_state_dict if family else state_dict_of, view)
        )
        groups = [
            SavedGroup(names, packer.node(options_of(group), f"group_{index}"))
            for index, (names, group) in enumerate(
                zip(view.group_names(), view.inner.param_groups, strict=True)
            )
        ]
        added = additions(view, state_dict) if family else None
        live = None if added is None else moments.read_state(view)
        if family and self._elementwise(view, live):
            saved = SavedOptimizer(family.name, groups)
            saved.added = packer.node(added or None, "added")
        else:
            labels = view.labels()
            is_private = any("@" in label for label in labels)  # of a part of a weight
            state_dict = state_dict or _call_state_dict(
                name, partial(state_dict_of, view)
            )
            state = labelled_state(view, state_dict, labels)
            saved = SavedOptimizer(
                None, groups, labels, packer.node(state, kind="moment")
            )
        saved.tensor_options = tensor_options(view.inner)
        launch = self._job.launch.of_optimizer(view.inner, trained=True)
        component = Component("optimizer", type_name(view.inner))
        self._finish(name, component, packer, packer.finish(saved, launch), is_private)

    def _elementwise(self, view: OptimizerView, live: moments.LiveState | None) -> bool:
        """Add the optimizer's state as pieces, if all of it is what its class keeps."""
        state, family = self._state, view.family
        if live is None or family is None:
            return False
        outline = moments.Outline(
            view.name,
            family,
            len(state.sources),
            self._overlap,
            moments.weights_of(view),
            live.entries,
        )
        made = self._job.state_pieces.get((view.name, view.part))
        if made is None or made.outline != outline:
            made = moments.make_pieces(outline)
            self._job.state_pieces[view.name, view.part] = made
        state.pieces += made.pieces
        state.sources += live.memory
        state.duplicates += made.duplicates
        if self._overlap:
            named = zip(made.names, live.values, strict=True)
            state.watched += [(n, v) for n, v in named if n and isinstance(v, Tensor)]
        return True


def _call_state_dict(name: str, read: Callable[[], _T]) -> _T:
    try:
        return read()
    except CheckpointError:
        raise
    except Exception as error:
        raise UnsupportedStateError(
            f"The state_dict of {name} raised {error!r}, so nothing was saved."
        ) from error
