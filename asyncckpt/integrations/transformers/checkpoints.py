"""Turns the training arguments into saves, loads and retention."""

from __future__ import annotations

import os
import time
from typing import Any

from transformers.trainer import TRAINER_STATE_NAME

from asyncckpt.checkpointer import AsyncCheckpointer
from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    MismatchError,
)
from asyncckpt.format.best import Best
from asyncckpt.integrations.transformers.progress import BestSave, Progress
from asyncckpt.load.checkpoint import Checkpoint, open_checkpoint
from asyncckpt.log import logger
from asyncckpt.state.sources import Exactly
from asyncckpt.storage import Location


def is_trainers_own(path: str | os.PathLike[str]) -> bool:
    """Whether this is a ``checkpoint-N`` folder that the plain ``Trainer`` wrote."""
    return os.path.isfile(os.path.join(path, TRAINER_STATE_NAME))


class Checkpoints:
    """The checkpoints of one call of ``train``."""

    def __init__(self, trainer: Any, path: str, options: dict[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._location = Location.parse(path)
        self.progress = Progress(trainer)
        self.has_schedule = bool(
            options.get("every") or options.get("preemption_signals")
        )
        self.checkpointer = self._handle({"trainer": self.progress})

    def attach(self) -> None:
        """Take the objects that the trainer has just prepared, at step 0."""
        self.progress = Progress(self._trainer)
        self.checkpointer = self._handle(self._objects())

    def save(self, *, if_due: bool = False) -> bool:
        state, progress = self._trainer.state, self.progress
        step, before = state.global_step, progress.best
        metadata = {
            "epoch": state.epoch,
            "train_batch_size": state.train_batch_size,
        }
        is_best = state.best_global_step == step and not (
            before and before.step == step
        )
        if is_best:
            progress.best = BestSave(step)
            metric = self._trainer.args.metric_for_best_model.removeprefix("eval_")
            metadata[f"eval_{metric}"] = float(state.best_metric)
            metadata[progress.best.mark] = time.time()
        elif before:
            progress.best = BestSave(before.step, before.saves_since + 1)
        handle = self._handle(self._objects(), **self._retention())
        pending = (handle.maybe_save if if_due else handle.save)(
            step, metadata=metadata
        )
        if pending is None:
            progress.best = before
        elif is_best:
            progress.pending_best = pending
        return pending is not None

    def load(self, which: str | None) -> Checkpoint:
        """Load the checkpoint at ``which``, or the run's newest sound one."""
        try:
            loaded = self._handle(self._objects(whole=True)).load(which)
        except MismatchError:
            if not self._trainer.args.save_only_model:
                raise
            loaded = self.checkpointer.load(which)
            self._warn(
                "%s was saved with save_only_model, so the optimizer and the "
                "learning-rate schedule start afresh.",
                which or self._location,
            )
        if loaded is None:
            raise CheckpointNotFoundError(f"{self._location} has no checkpoint left.")
        return loaded

    def find_best(self, loaded: Checkpoint, recorded: str | None) -> str | None:
        """Where the loaded run's best checkpoint is now. The run may have moved."""
        if self.progress.best == BestSave(loaded.step):
            return loaded.path
        if recorded is None or is_trainers_own(recorded):
            return recorded
        then, run = Location.parse(recorded), Location.parse(loaded.path).parent
        places = [run / then.name] if run else []
        # The checkpoint must not choose what kind of store is contacted.
        if then.is_local or then.protocol == self._location.protocol:
            places.append(then)
        for place in map(str, places):
            if self.exists(place):
                return place
        self._warn("The best checkpoint, %s, is gone. It is ignored.", recorded)
        self.progress.best = None
        return None

    def exists(self, path: str | None = None) -> bool:
        try:
            self.open(path)
        except CheckpointNotFoundError:
            return False
        except DamagedCheckpointError:  # `load` falls back, or says why it cannot
            pass
        return True

    def open(self, path: str | None) -> Checkpoint:
        own = self._location
        location = own if path is None else Location.parse(path)
        alike = own.shares_options_with(location)
        options = self._options.get("storage_options") if alike else None
        return open_checkpoint(str(location), storage_options=options)

    def _objects(self, *, whole: bool = False) -> dict[str, Any]:
        trainer = self._trainer
        objects = {"model": trainer.model_wrapped, "trainer": self.progress}
        if trainer.args.save_only_model and not whole:
            return Exactly(objects)
        objects["optimizer"] = trainer.optimizer
        objects["scheduler"] = trainer.lr_scheduler
        objects["scaler"] = trainer.accelerator.scaler
        for index, obj in enumerate(trainer.accelerator._custom_objects):
            objects[f"object_{index}" if index else "object"] = obj
        return {name: obj for name, obj in objects.items() if obj is not None}

    def _retention(self) -> dict[str, Any]:
        """As in ``Trainer``, the best counts towards the limit."""
        limit, best = (
            max(self._trainer.args.save_total_limit or 0, 0),
            self.progress.best,
        )
        if not (limit or self._options.get("keep_every")):
            return {}
        if best and best.saves_since >= limit > 1:
            limit -= 1
        return {
            "keep_last": limit or None,
            "keep_best": best and Best(best.mark, "max"),
        }

    def _handle(self, objects: dict[str, Any], **retention: Any) -> AsyncCheckpointer:
        path = str(self._location)
        return AsyncCheckpointer(objects, path, **self._options, **retention)

    def _warn(self, message: str, *args: object) -> None:
        if self._trainer.is_world_process_zero():
            logger.warning(message, *args)
