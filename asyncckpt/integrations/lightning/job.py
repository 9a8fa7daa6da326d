"""The callback's options, and a ``Trainer``'s objects under their saved names."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from asyncckpt import (
    Best,
    Checkpoint,
    CheckpointNotFoundError,
    MismatchError,
)
from asyncckpt.integrations.interface import (
    Handle,
    Location,
    signals_of,
)
from asyncckpt.integrations.lightning.packages import callbacks_of, classes, overrides

VALUES, AVERAGE = "lightning", "average"
_HOOKS = ("on_save_checkpoint", "on_load_checkpoint")


class Values:
    """Carries all that is no model, optimizer or scheduler into a save, and back."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = state


@dataclass(frozen=True)
class Settings:
    """The arguments of ``AsyncCheckpoint``, checked."""

    path: str = field(repr=False)
    options: Mapping[str, Any] = field(repr=False)
    signals: tuple[Any, ...] | None  # None for those that Lightning catches

    @classmethod
    def parse(cls, path: Any, options: Mapping[str, Any], signals: Any) -> Settings:
        location = Location.parse(path)
        settings = cls(
            location.path if location.is_local else path,
            options,
            None if signals is None else signals_of(signals),
        )
        settings.handle()  # A wrong option shows now, and not after the model is built.
        return settings

    @property
    def best(self) -> Best | None:
        return self.options.get("keep_best")

    def handle(self, source: Any = None, signals: tuple[Any, ...] = ()) -> Handle:
        return Handle(
            source or {VALUES: Values()},
            self.path,
            **self.options,
            preemption_signals=signals,
            before_waiting=lambda: None,
        )

    def best_path(self) -> str:
        """By ``keep_best``, else by the rule that the run records, else the newest."""
        handle = self.handle()
        if not handle.has_commit():
            return ""
        for which in (self.best,) if self.best else ("best", None):
            with suppress(CheckpointNotFoundError):
                return handle.open(None, which).path
        return ""


class TrainerJob:
    """One call of ``fit``, ``validate``, ``test`` or ``predict``."""

    def __init__(self, trainer: Any, settings: Settings) -> None:
        self.trainer, self.settings = trainer, settings
        self.values = Values()
        self.objects: dict[str, Any] = {VALUES: self.values}
        self.handle = settings.handle(self.objects)

    def listen(self, signals: tuple[Any, ...]) -> None:
        self.handle = self.settings.handle(self.objects, signals)

    def find_objects(self) -> None:
        """Look anew, since a callback may have replaced an optimizer or a scheduler."""
        trainer = self.trainer
        swa = callbacks_of(trainer, "StochasticWeightAveraging")
        schedulers = [
            config.scheduler
            for config in trainer.lr_scheduler_configs
            # That callback saves its own, and makes it only once an epoch starts.
            if not any(config.scheduler is each._swa_scheduler for each in swa)
        ]
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self.objects.clear()
        self.objects |= {
            "model": trainer.strategy.model,
            **_numbered(AVERAGE, [c._average_model for c in self.averaging_callbacks]),
            **_numbered("optimizer", trainer.optimizers),
            **_numbered("scheduler", schedulers),
            **_numbered("scaler", [scaler]),
            VALUES: self.values,
        }

    def load(
        self, which: Any, only: list[str] | None = None, *, is_logged: bool = True
    ) -> Checkpoint | None:
        handle, strict = self.handle, self.module.strict_loading
        try:
            return handle.logging_loads(is_logged).load(which, only=only, strict=strict)
        except MismatchError as error:
            error.add_note(
                "In Lightning, strict=False is the module's strict_loading = False."
            )
            raise
        finally:
            handle.logging_loads(True)

    @property
    def has_callback_load_hooks(self) -> bool:
        return any(overrides(c, "on_load_checkpoint") for c in self.trainer.callbacks)

    @property
    def averaging_callbacks(self) -> list[Any]:
        """Those whose average is saved as a model, in place of their two hooks."""
        bases = classes("callbacks", "WeightAveraging")
        return [
            each
            for each in callbacks_of(self.trainer, "WeightAveraging")
            if all(
                any(getattr(type(each), hook) is getattr(b, hook) for b in bases)
                for hook in _HOOKS
            )
        ]

    @property
    def hooked_callbacks(self) -> list[Any]:
        """Those whose checkpoint hooks are run."""
        skipped = self.averaging_callbacks
        return [each for each in self.trainer.callbacks if each not in skipped]

    @property
    def module(self) -> Any:
        return self.trainer.lightning_module


def _numbered(stem: str, objects: list[Any]) -> dict[str, Any]:
    found = enumerate(obj for obj in objects if obj is not None)
    return {f"{stem}_{number}" if number else stem: obj for number, obj in found}
