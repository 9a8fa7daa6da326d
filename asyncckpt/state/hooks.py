"""The pre-hooks that a program registered for ``save_state`` and ``load_state``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from asyncckpt.errors import CheckpointError, UsageError


class _Placeholder(Mapping[str, Any]):
    """Stands in for a model's weights. An empty dict would be written out unnoticed."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UsageError(
            "weights holds only placeholders to pop, since nothing is gathered. Get a "
            "model's weights from accelerator.get_state_dict(model)."
        )

    __getitem__ = __iter__ = __len__ = __reduce_ex__ = _refuse

    def __eq__(self, other: object) -> bool:
        return self is other


class Hooks:
    def __init__(self, accelerator: Any) -> None:
        self._models = list(accelerator._models) if accelerator else []
        self.on_save, self.on_load = (
            list(getattr(accelerator, f"_{call}_model_state_pre_hook", {}).values())
            for call in ("save", "load")
        )

    def save(self, folder: str) -> None:
        # Hooks pop from both lists to keep accelerate from writing a model. Ours are
        # copies, so every model is saved all the same.
        weights = [_Placeholder() for _ in self._models]
        _run(self.on_save, list(self._models), weights, folder)

    def load(self, folder: str) -> None:
        _run(self.on_load, list(self._models), folder)


def _run(hooks: list[Callable[..., object]], *args: object) -> None:
    for hook in hooks:
        try:
            hook(*args)
        except Exception as error:
            name = getattr(hook, "__qualname__", type(hook).__name__)
            raise CheckpointError(
                f"The pre-hook {name} raised {error!r}. Mend it, or pass "
                "run_hooks=False."
            ) from error
