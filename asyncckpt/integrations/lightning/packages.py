"""Lightning's two packages, and a way to step in where it has no hook."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

from asyncckpt import MissingDependencyError, UnsupportedStateError

_INSTALL = 'pip install "lightning>=2.6"'
# Each has classes of its own, which the other does not accept.
_PACKAGES = [
    name
    for name in ("lightning.pytorch", "pytorch_lightning")
    if find_spec(name.partition(".")[0])
]
if not _PACKAGES:
    raise MissingDependencyError(
        f"AsyncCheckpoint needs Lightning. Install it with: {_INSTALL}"
    )


def classes(module: str, name: str) -> tuple[Any, ...]:
    """Return the class of this name from each installed package that has it."""
    modules = (import_module(f"{package}.{module}") for package in _PACKAGES)
    return tuple(getattr(each, name) for each in modules if hasattr(each, name))


def package_of(trainer: Any) -> Any:
    modules = [cls.__module__ for cls in type(trainer).__mro__]
    return import_module(
        next(name for name in _PACKAGES if f"{name}.trainer.trainer" in modules)
    )


def callbacks_of(trainer: Any, name: str) -> list[Any]:
    """Return the trainer's callbacks of one of Lightning's classes."""
    kinds = classes("callbacks", name)
    return [each for each in trainer.callbacks if isinstance(each, kinds)]


def overrides(obj: Any, hook: str) -> bool:
    """Whether a module or callback has code of its own for ``hook``."""
    bases = *classes("callbacks", "Callback"), *classes("core", "LightningModule")
    method = getattr(obj, hook)
    return all(getattr(method, "__func__", None) is not getattr(b, hook) for b in bases)


class Patches(ExitStack):
    """Replaces attributes of single objects, until it is closed."""

    def __enter__(self) -> Self:
        return self

    def set(self, obj: Any, name: str, value: Any) -> None:
        own = vars(obj)
        if not hasattr(obj, name):
            raise UnsupportedStateError(
                f"This Lightning's {type(obj).__name__} has no {name}, which "
                "AsyncCheckpoint needs. It is tested with Lightning 2.6."
            )
        if name in own:
            self.callback(own.__setitem__, name, own[name])
        else:
            self.callback(own.pop, name, None)
        own[name] = value

    def wrap(self, obj: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have a method call ``wrapper``, with the original as its first argument."""
        self.set(obj, name, _Wrapper(obj, name, wrapper))


class _Wrapper:
    def __init__(self, obj: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._place = obj, name
        self._call = partial(wrapper, getattr(obj, name, None))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned loader worker may get a copy of the Trainer, through a data module.
        return getattr, self._place
