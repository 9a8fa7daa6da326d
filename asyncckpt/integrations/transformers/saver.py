"""Takes each snapshot, and keeps its folder open for subclasses and callbacks."""

from __future__ import annotations

import copy
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import broadcast_object_list
from torch import Tensor
from transformers import TrainerCallback
from transformers.trainer import TRAINER_STATE_NAME

from asyncckpt.integrations.interface import format_truncated
from asyncckpt.integrations.transformers import overrides
from asyncckpt.integrations.transformers.checkpoints import Checkpoints
from asyncckpt.integrations.transformers.folders import StepFiles, folder_name
from asyncckpt.integrations.transformers.overrides import WeightMarks, overriders
from asyncckpt.integrations.transformers.processor import ProcessorFiles


class Saver:
    """The saves of one call of ``train``."""

    def __init__(self, trainer: Any, checkpoints: Checkpoints) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._processor = ProcessorFiles(trainer)
        self._depth = 0
        self._next: StepFiles | None = None  # from a save's beginning to its snapshot
        self._is_local = False  # whether this save is only for the local tier
        self._was_skipped = False  # one of Trainer's writes, in this save
        self._weights: WeightMarks | None = None
        self._warned: set[str] = set()

    @contextmanager
    def holding_commit(self) -> Iterator[None]:
        """A save that begins in here commits only after the outermost block ends."""
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._depth and (files := self._checkpoints.files):
                files.seal()

    def call_save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        """Call ``_save_checkpoint``, with the overrides on both sides of the mixin."""
        trainer, before = self._trainer, self._checkpoints.files
        with self.holding_commit():
            try:
                return type(trainer)._save_checkpoint(trainer, *args, **kwargs)
            except Exception as error:
                files = self._checkpoints.files
                if not files or files is before:  # There is no snapshot yet.
                    raise
                if not overrides.lacks_trainers_file(error, files.path.name):
                    if isinstance(error, OSError) and _is_write_failure(error):
                        files.failure = error
                    raise
                methods = format_truncated(overriders(trainer, "_save_checkpoint"))
                overrides.warn_of_missing_file(methods, error, self._warned)
                return None

    def call_on_save(self, on_save: Any, args: Any, state: Any, control: Any) -> Any:
        """Go on past a callback that looks for one of ``Trainer``'s own files."""
        try:
            return on_save(args, state, control)
        except Exception as error:
            handler = getattr(on_save, "__self__", self._trainer.callback_handler)
            folder = folder_name(state.global_step)
            frames = traceback.walk_tb(error.__traceback__)
            owners = {id(frame.f_locals.get("self")) for frame, _ in frames}
            at = [n for n, each in enumerate(handler.callbacks) if id(each) in owners]
            if not (at and overrides.lacks_trainers_file(error, folder)):
                raise
            method = f"{type(handler.callbacks[at[0]]).__name__}.on_save"
            overrides.warn_of_missing_file(method, error, self._warned)
        rest = copy.copy(handler)
        rest.callbacks = handler.callbacks[at[0] + 1 :]
        return self.call_on_save(type(rest).on_save.__get__(rest), args, state, control)

    @contextmanager
    def replacing_trainers_files(self) -> Iterator[None]:
        """Enclose the overrides, and save even if none calls ``super()``."""
        files = self._begin()
        try:
            yield
            if self._next and self._has_saved(files):
                if files.path not in self._checkpoints.folders.old:
                    (files.path / TRAINER_STATE_NAME).unlink(missing_ok=True)
                self._snapshot()
        finally:
            self._next = None

    def save(self) -> None:
        """Do what ``Trainer._save_checkpoint`` does, in the same order."""
        trainer, files = self._trainer, self._next or self._begin()
        folder = os.path.join(trainer.args.output_dir, files.path.name)
        try:
            if self._has_writers():
                os.makedirs(folder, exist_ok=True)
            if overriders(trainer, "save_model", "_save"):
                self._save_model(folder)
            if not trainer.args.save_only_model:
                for name in overrides.SAVE_METHODS[3:]:
                    with self._tolerating(folder, name):
                        getattr(trainer, name)(folder)
            self._snapshot()
        finally:
            self._next = None

    def save_on_schedule(self, *, is_local: bool) -> None:
        """Save for ``every`` or a signal, which no override may turn down."""
        trainer, before = self._trainer, self._checkpoints.files
        self._is_local = is_local
        try:
            trainer._save_checkpoint(trainer.model_wrapped, None)
            if self._checkpoints.files is before:
                self._checkpoints.warn(
                    "%s did not save step %d in the background, so the step is saved "
                    "without it, and without the files that it writes.",
                    format_truncated(overriders(trainer, "_save_checkpoint")),
                    trainer.state.global_step,
                )
                self.save()
        finally:
            self._is_local = False

    def replaces(self, folder: str | None) -> bool:
        """Whether the coming snapshot stands in for what Trainer would write here."""
        if not (folder and self._next):
            return False
        if Path(os.path.abspath(folder)) != self._next.path:
            return False
        os.makedirs(folder, exist_ok=True)
        self._was_skipped = True
        return True

    def has_other_weights(self, state_dict: dict[str, Any] | None) -> bool:
        """Whether an override has put weights such as an average in the best model."""
        if self._weights is None:
            return False
        if state_dict is None:
            return bool(self._weights.changed())
        live = _addresses(self._trainer.model.state_dict())
        return not _addresses(state_dict) <= live

    def _save_model(self, folder: str) -> None:
        trainer = self._trainer
        if (
            trainer.args.load_best_model_at_end
            and trainer.state.best_global_step == trainer.state.global_step
            and not overrides.is_sharded(trainer)
        ):
            self._weights = WeightMarks(trainer.model)
        try:
            with self._tolerating(folder, "save_model", "_save"):
                trainer.save_model(folder, _internal_call=True)
        finally:
            self._weights = None

    def _begin(self) -> StepFiles:
        checkpoints = self._checkpoints
        files = StepFiles(
            checkpoints.folders,
            self._trainer.state.global_step,
            checkpoints.checkpointer.timeout,
            is_local=self._is_local,
        )
        if checkpoints.files and checkpoints.files.path == files.path:
            checkpoints.checkpointer.join()  # it may still be reading this folder
        self._next, self._was_skipped = files, False
        return files

    def _snapshot(self) -> None:
        files, self._next = self._next, None
        assert files
        files.processor = self._processor.current()
        self._checkpoints.save(files)

    def _has_saved(self, files: StepFiles) -> bool:
        """Whether an override has saved in its own way, and not skipped the save."""
        wrote = self._was_skipped or bool(files.written())
        return bool(broadcast_object_list([wrote])[0])

    def _has_writers(self) -> bool:
        callbacks = self._trainer.callback_handler.callbacks
        return bool(overriders(self._trainer, *overrides.SAVE_METHODS)) or any(
            getattr(type(callback), "on_save", None) is not TrainerCallback.on_save
            for callback in callbacks
        )

    def _tolerating(self, folder: str, *names: str) -> Any:
        return overrides.warn_if_file_is_missing(
            self._trainer, folder, self._warned, *names
        )


def _is_write_failure(error: OSError) -> bool:
    return not isinstance(error, FileNotFoundError | ConnectionError | TimeoutError)


def _addresses(state_dict: dict[str, Any]) -> set[int]:
    return {each.data_ptr() for each in state_dict.values() if isinstance(each, Tensor)}
