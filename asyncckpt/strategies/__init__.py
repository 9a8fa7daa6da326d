"""One module for each way to distribute a model, with all of its private names.

A strategy's module is imported only once one of its objects is seen, so a private name
that a new release drops cannot break the users of another strategy. To add a strategy,
subclass `Strategy` in a new module, and list how to recognise its objects in `_SIGNS`.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.strategies.base import Engine, Strategy, Wrapper
from asyncckpt.strategies.optimizers import TORCH_FAMILIES, Family, type_name
from asyncckpt.strategies.subclasses import leaves_of, unwrapped

if TYPE_CHECKING:
    from asyncckpt.strategies.ddp import DDP
    from asyncckpt.strategies.dtensor import DTensors


class _Signs(NamedTuple):
    tested: str
    classes: tuple[str, ...]  # each as `type_name` gives it, or a whole package
    attributes: tuple[str, ...] = ()  # that it leaves on plain tensors and modules


_TORCH = "torch 2.9 to 2.13"
_SIGNS = {
    "ddp": _Signs(_TORCH, ("torch.DistributedDataParallel",)),
    "fsdp1": _Signs(
        _TORCH,
        ("torch.FullyShardedDataParallel",),
        ("_fsdp_flattened", "_is_flat_param"),
    ),
    "dtensor": _Signs(
        _TORCH, ("torch.DTensor", "torch.FSDPModule"), ("_is_fsdp_managed_module",)
    ),
    "deepspeed": _Signs(
        "DeepSpeed 0.18.6 to 0.20",
        ("deepspeed",),
        ("ds_tensor", "_hp_mapping", "_z3_optimizer"),
    ),
}
_BY_CLASS = {cls: name for name, signs in _SIGNS.items() for cls in signs.classes}
_BY_ATTRIBUTE = {a: name for name, signs in _SIGNS.items() for a in signs.attributes}
# Saving and loading code from these packages gathers, shards and renames weights.
PACKAGES = ("deepspeed.", "torch.distributed.algorithms.", "torch.distributed.fsdp.")
# Wrappers that distribute nothing: their module, class, attribute and `in_keys`.
_PLAIN_WRAPPERS = (
    ("torch.nn", "DataParallel", "module", True),
    ("torch._dynamo", "OptimizedModule", "_orig_mod", True),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
        False,
    ),
    ("lightning.fabric.wrappers", "_FabricModule", "_forward_module", True),
    ("lightning_fabric.wrappers", "_FabricModule", "_forward_module", True),
)
PLAIN = Strategy()

_T = TypeVar("_T")


def cached_by_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return lru_cache(maxsize=4096)(function)


def of(obj: object) -> Strategy:
    """Return the strategy that a tensor, module, optimizer or scheduler belongs to."""
    if (strategy := of_class(type(obj))) is PLAIN:
        for attribute in getattr(obj, "__dict__", ()):
            if attribute in _BY_ATTRIBUTE:
                return _named(_BY_ATTRIBUTE[attribute])
    return strategy


@cached_by_class
def of_class(cls: type) -> Strategy:
    for base in cls.__mro__:
        package = str(base.__module__).partition(".")[0]
        if name := _BY_CLASS.get(f"{package}.{base.__name__}", _BY_CLASS.get(package)):
            return _named(name)
    return PLAIN


def ddp_strategy() -> DDP:
    return _named("ddp")  # type: ignore[return-value]


def dtensor_strategy() -> DTensors:
    return _named("dtensor")  # type: ignore[return-value]


@cached_by_class
def wrapper_of(cls: type) -> Wrapper | None:
    """Return how a module of this class wraps another, if it does."""
    if (wrapper := of_class(cls).wrapper) and issubclass(cls, wrapper.base):
        return wrapper
    for module, name, attribute, in_keys in _PLAIN_WRAPPERS:
        base = getattr(sys.modules.get(module), name, None)
        if base and issubclass(cls, base):
            return Wrapper(base, attribute, in_keys)
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while wrapper := wrapper_of(type(module)):
        module = getattr(module, wrapper.attribute)
    return module


def engine_of(module: nn.Module) -> Engine | None:
    """Return the engine among the module's wrappers, if there is one."""
    while wrapper := wrapper_of(type(module)):
        if engine := of_class(type(module)).engine(module):
            return engine
        module = getattr(module, wrapper.attribute)
    return None


def family_of(optimizer: Any) -> Family | None:
    """Return the state that an optimizer keeps, if its exact class is known."""
    return TORCH_FAMILIES.get(type_name(optimizer)) or of(optimizer).family(optimizer)


def shard_of(tensor: Tensor) -> Tensor:
    """Return the part of ``tensor`` that lies on this rank, of whatever class."""
    return (
        dtensor_strategy().local_of(tensor) if isinstance(tensor, DTensor) else tensor
    )


def local_of(tensor: Tensor) -> Tensor:
    """Return `shard_of` a tensor, without a subclass that only wraps it."""
    return tensor if type(tensor) is Tensor else unwrapped(shard_of(tensor))


def local_bytes(tensor: Tensor) -> int:
    return sum(leaf.nbytes for leaf in leaves_of(shard_of(tensor)).values())


def local_like(tensor: Tensor, like: Tensor) -> Tensor | None:
    """Return `local_of` a plain tensor that is shaped and sharded as ``like``."""
    if not isinstance(like, DTensor):
        local = tensor if tensor.shape == like.shape else None
    elif isinstance(tensor, DTensor):
        local = dtensor_strategy().local_like(tensor, like)
    else:
        return None
    if local is not None and type(local) is not Tensor:
        local = unwrapped(local)
    return local if type(local) is Tensor and local.layout is torch.strided else None


@contextmanager
def naming_tested_versions() -> Iterator[None]:
    """Explain a strategy's failure to find one of its framework's private names."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            module = frame.f_globals.get("__name__", "")
            name = module.removeprefix(f"{__name__}.").partition(".")[0]
            if module.startswith(__name__) and (signs := _SIGNS.get(name)):
                raise UnsupportedStateError(
                    f"asyncckpt's {name} strategy needs something that the installed "
                    f"framework lacks ({error}). It is tested with {signs.tested}: "
                    "install one of those, or a newer asyncckpt."
                ) from error
        raise


@cache
def _named(name: str) -> Strategy:
    strategy: Strategy = import_module(f"{__name__}.{name}").STRATEGY
    return strategy
