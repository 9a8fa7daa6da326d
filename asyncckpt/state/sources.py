"""Finds and names the objects of an ``Accelerator`` or a mapping."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from asyncckpt import strategies
from asyncckpt.errors import UnsupportedStateError, UsageError
from asyncckpt.state.launch import Launch
from asyncckpt.state.moments import StatePieces
from asyncckpt.strategies.base import Engine
from asyncckpt.strategies.layout import rescale_micro_steps


class AcceleratorCounters:
    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, int]:
        accelerator = self._accelerator
        return {
            "step": accelerator.step,
            "accumulation": accelerator.gradient_accumulation_steps,
        }

    def load_state_dict(self, state: dict[str, int]) -> None:
        accumulation = self._accelerator.gradient_accumulation_steps
        self._accelerator.step = rescale_micro_steps(
            state["step"], state["accumulation"], accumulation
        )

    def is_accumulating(self) -> bool:
        return not self._accelerator.sync_gradients


# Wrappers that only pass calls on to the object in this attribute.
_INNER = {
    "AcceleratedOptimizer": "optimizer",
    "_FabricOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "_PipelineStageBase": "submod",
}


class ExactMapping(dict[str, Any]):
    """A mapping to which a DeepSpeed engine's optimizer and counters are not added."""


@dataclass
class Member:
    name: str
    kind: str
    obj: Any
    pace: int = 1  # for a scheduler, how many steps it takes for each update
    engine: Engine | None = None  # the owner of an optimizer or of counters
    part: int = 0  # its place in the list that has this name


@dataclass
class Members:
    """A source's objects as of now, each once, in the order in which they load."""

    all: list[Member] = field(default_factory=list)
    _seen: set[int] = field(default_factory=set)

    def free_name(self, stem: str) -> str:
        name, count = stem, 0
        while any(f"{each.name}/".startswith(f"{name}/") for each in self.all):
            count += 1
            name = f"{stem}_{count}"
        return name

    def add(self, obj: Any, name: str | None = None, pace: int = 1) -> None:
        obj = _unwrapped(obj)
        kind = _kind(obj)
        identity = id(strategies.unwrap(obj) if kind == "model" else obj)
        engine = next((each for each in self.engines() if each.owns(obj)), None)
        if engine:
            kind, obj, identity = "optimizer", engine.optimizer, id(engine.optimizer)
        elif not isinstance(obj, nn.Module):
            _check_optimizer(obj)
        if identity not in self._seen:
            self._seen.add(identity)
            name = name or self.free_name(kind)
            part = sum(member.name == name for member in self.all)
            self.all.append(Member(name, kind, obj, pace, engine, part))

    def add_counters(self, stem: str, obj: Any, engine: Engine | None = None) -> None:
        self.all.append(Member(self.free_name(stem), "counters", obj, engine=engine))

    def engines(self) -> list[Engine]:
        models = (member.obj for member in self.all if member.kind == "model")
        return list(filter(None, map(strategies.engine_of, models)))

    def is_accumulating(self) -> bool:
        counters = (m.obj for m in self.all if m.kind == "counters")
        return any(counter.is_accumulating() for counter in counters)


class Source:
    """What a checkpointer was given. It is looked into anew at each call."""

    def __init__(self, source: object) -> None:
        accelerate = sys.modules.get("accelerate")
        self.accelerator: Any = None
        self.launch = Launch()
        # Each optimizer's pieces at the last save, by its name and part.
        self.state_pieces: dict[tuple[str, int], StatePieces] = {}
        self._mapping: Mapping[str, Any] = {}
        if accelerate and isinstance(source, accelerate.Accelerator):
            self.accelerator = source
        elif isinstance(source, Mapping) and source:
            self._mapping = source
            _check_mapping(source)
        else:
            what = (
                "an empty mapping"
                if isinstance(source, Mapping)
                else type(source).__name__
            )
            raise UsageError(
                f"The source must be an Accelerator or a mapping such as "
                f"{{'model': model, 'optimizer': optimizer}}, not {what}."
            )

    @property
    def project_dir(self) -> str | None:
        return self.accelerator.project_dir if self.accelerator else None

    @property
    def loaders(self) -> list[Any]:
        return self.accelerator._dataloaders if self.accelerator else []

    @property
    def registered(self) -> list[Any]:
        """The objects given to ``register_for_checkpointing``, without wrappers."""
        given = self.accelerator._custom_objects if self.accelerator else ()
        return [
            strategies.unwrap(obj) if _kind(obj) == "model" else obj
            for obj in map(_unwrapped, given)
        ]

    @property
    def device(self) -> torch.device:
        """The device whose random numbers this rank draws."""
        if self.accelerator and self.accelerator.device.type != "cpu":
            device = torch.device(self.accelerator.device)
            if device.type == "cuda" and device.index is None:
                # Other threads have their own current device, which starts at 0.
                return torch.device("cuda", torch.cuda.current_device())
            return device
        given = (_unwrapped(obj) for _, obj in _parts(self._mapping))
        for model in self.accelerator._models if self.accelerator else given:
            if isinstance(model, nn.Module):
                for param in model.parameters():
                    if param.device.type not in ("cpu", "meta"):
                        return param.device
                    break
        if torch.cuda.is_initialized():  # offloaded weights rest on the CPU
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    @strategies.naming_tested_versions()
    def members(self) -> Members:
        members = Members()
        _check_mapping(self._mapping)
        given = [*_parts(self._mapping), *self._prepared()]
        # Models first: an optimizer is known as an engine's only once that is found.
        for name, obj in sorted(
            given, key=lambda item: _kind(_unwrapped(item[1])) != "model"
        ):
            members.add(obj, name, _pace(obj))
        for engine in (
            () if isinstance(self._mapping, ExactMapping) else members.engines()
        ):
            for obj in (engine.optimizer, engine.scheduler):
                if obj is not None:
                    members.add(obj)
            members.add_counters(engine.name, engine, engine)
        if self.accelerator:
            members.add_counters("accelerator", AcceleratorCounters(self.accelerator))
        return members

    def check_process_group(self) -> None:
        """Refuse processes without a group: each would commit its part as a whole."""
        several = self.accelerator and self.accelerator.num_processes > 1
        if several and not torch.distributed.is_initialized():
            raise UsageError(
                "The Accelerator has several processes, but no torch.distributed "
                "process group. Save and load before accelerator.end_training()."
            )

    def count(self) -> int:
        """How many objects it has so far."""
        return len(_parts(self._mapping)) + sum(1 for _ in self._prepared(scaler=False))

    def _prepared(self, scaler: bool = True) -> Iterator[tuple[str | None, Any]]:
        if (accelerator := self.accelerator) is None:
            return
        models = accelerator._models
        if accelerator.distributed_type.name.startswith("MULTI_"):
            models = map(strategies.ddp_strategy().with_wrapper, models)
        for obj in (
            *models,
            *accelerator._optimizers,
            *accelerator._schedulers,
            *accelerator._custom_objects,
            accelerator.scaler if scaler else None,
        ):
            if _unwrapped(obj) is not None:
                yield None, obj


def _parts(mapping: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return the mapping's objects with their names. Those of a list share one."""
    return [(name, obj) for name, value in mapping.items() for obj in _listed(value)]


def _listed(value: Any) -> Sequence[Any]:
    is_list = isinstance(value, list | tuple) and not hasattr(value, "state_dict")
    return value if is_list else [value]


def _unwrapped(obj: Any) -> Any:
    for cls in type(obj).__mro__:
        if cls.__name__ in _INNER and cls.__module__.startswith(
            ("accelerate.", "lightning", "torch.distributed.pipelining.")
        ):
            return _unwrapped(getattr(obj, _INNER[cls.__name__]))
    return obj


def _kind(obj: Any) -> str:
    if isinstance(obj, nn.Module):
        return "object" if _speaks_for_itself(obj) else "model"
    if isinstance(obj, torch.optim.Optimizer):
        return "object" if is_container(obj) else "optimizer"
    if isinstance(obj, torch.amp.GradScaler):
        return "scaler"
    if isinstance(obj, torch.optim.lr_scheduler.LRScheduler) or strategies.of(
        obj
    ).is_scheduler(obj):
        return "scheduler"
    return "object"


def is_container(optimizer: Any) -> bool:
    """Whether it only holds other optimizers, and saves them by code of its own."""
    return (
        isinstance(optimizer, torch.optim.Optimizer)
        and isinstance(vars(optimizer).get("optimizers"), list)
        and type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
        and not getattr(optimizer, "state", None)
    )


def _speaks_for_itself(module: nn.Module) -> bool:
    """Whether a module writes and reads its own ``state_dict``, and is not sharded."""
    cls = type(module)
    return (
        cls.state_dict is not nn.Module.state_dict
        and cls.load_state_dict is not nn.Module.load_state_dict
        and strategies.unwrap(module) is module
        and not hasattr(module, "_is_accelerate_prepared")
        and not any(
            isinstance(param, DTensor) or strategies.of(param).is_placeholder(param)
            for param in module.parameters()
        )
    )


def _pace(obj: Any) -> int:
    if type(obj).__name__ != "AcceleratedScheduler":
        return 1
    if obj.split_batches or not obj.step_with_optimizer:
        return 1
    return int(sys.modules["accelerate"].PartialState().num_processes)


def _check_optimizer(obj: Any) -> None:
    strategies.of(obj).check_member(obj)
    if type(obj).__name__ == "ZeroRedundancyOptimizer":
        raise UnsupportedStateError(
            "asyncckpt cannot checkpoint a ZeroRedundancyOptimizer. Shard the "
            "optimizer with FSDP or DeepSpeed ZeRO instead."
        )


def _check_stateful(name: str, obj: Any, verb: str) -> None:
    methods = ("state_dict", "load_state_dict")
    if not any(
        all(callable(getattr(each, method, None)) for method in methods)
        for each in (obj, _unwrapped(obj))
    ):
        remedy = (
            "Leave it out, and loop over checkpointer.batches(loader), which saves "
            "its position."
            if isinstance(obj, DataLoader)
            else "Wrap it in an object that has them, or pass plain values as "
            "save(metadata=...)."
        )
        raise UsageError(
            f"source[{name!r}] {verb} a {type(obj).__name__}, with no state_dict and "
            f"load_state_dict. {remedy}"
        )


def _check_mapping(mapping: Mapping[Any, Any]) -> None:
    for name, value in mapping.items():
        if not isinstance(name, str) or not name:
            raise UsageError(
                f"The source's keys must be non-empty strings, not {name!r}."
            )
        for obj in _listed(value):
            _check_stateful(name, obj, "is" if obj is value else "holds")
        if not _listed(value):
            raise UsageError(f"source[{name!r}] is an empty list. Leave it out.")
        if len(kinds := {_kind(_unwrapped(obj)) for obj in _listed(value)}) > 1:
            raise UsageError(
                f"source[{name!r}] mixes parts of the kinds "
                f"{' and '.join(sorted(kinds))}. Give each kind a key of its own."
            )
    for name in mapping:
        if inner := next((key for key in mapping if key.startswith(f"{name}/")), None):
            raise UsageError(
                f"The source's keys {name!r} and {inner!r} could give two tensors the "
                "same name. Rename one."
            )
