"""Turns the training arguments into saves, loads and retention."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from asyncckpt import (
    Best,
    Checkpoint,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    MismatchError,
    UsageError,
)
from asyncckpt.integrations.interface import (
    LEFT_OUT,
    NO_POSITION,
    ExactMapping,
    Handle,
    Location,
    SavedFiles,
    logger,
)
from asyncckpt.integrations.transformers import trl_state
from asyncckpt.integrations.transformers.folders import (
    Folders,
    StepFiles,
    folder_name,
    is_trainers_own,
    last_of_trainer_in,
)
from asyncckpt.integrations.transformers.progress import (
    BestSave,
    BestSoFar,
    PlainProgress,
    Progress,
)

_OURS, _PLAIN = "trainer", "trainer_state"  # what each calls the trainer's state
# Trainer finds its own place in the data, and never saves an adapter's base model.
_IDLE_NOTES = (NO_POSITION, LEFT_OUT)


@dataclass
class Found:
    """A checkpoint whose trainer state is loaded, and whose files are put back."""

    checkpoint: Checkpoint
    progress: Progress
    files: Path
    components: list[str]
    is_local: bool  # whether the local tier served it

    @property
    def is_plain(self) -> bool:
        """Whether the plain ``Trainer`` wrote it."""
        return self.progress.plain is not None


class Checkpoints:
    """The checkpoints of one call of ``train``."""

    def __init__(self, trainer: Any, path: str, options: dict[str, Any]) -> None:
        self._trainer, self._options = trainer, options
        self._location = Location.parse(path)
        self.progress = Progress(trainer)
        self.folders = Folders(trainer)
        self.files: StepFiles | None = None  # of the latest save
        self._sure_best = BestSoFar()  # the last that is known to be stored
        self._new_best = self._sure_best  # that of `progress.pending_best`
        self.checkpointer = self._handle({_OURS: self.progress})

    def lacks_last_step(self) -> bool:
        """Whether training ends here, at a step that is still to be saved.

        A share, an outage or a local tier may leave the run at any earlier step.
        """
        trainer, every = self._trainer, self._options.get("every")
        is_wanted = (
            isinstance(every, str)
            or self._options.get("local")
            or (every and self._options.get("max_outage"))
        )
        name = folder_name(trainer.state.global_step)
        files = self.files
        is_saved = files is not None and files.path.name == name and not files.is_local
        return bool(is_wanted and trainer.control.should_training_stop and not is_saved)

    def attach(self) -> None:
        """Take the objects that the trainer has just prepared, at step 0."""
        self.progress = Progress(self._trainer)
        self.checkpointer = self._handle(self._objects())

    def save(self, files: StepFiles) -> None:
        state, progress = self._trainer.state, self.progress
        if not files.is_local:
            self._settle_best()
        step, before = state.global_step, progress.best
        metadata = {
            "epoch": state.epoch,
            "train_batch_size": state.train_batch_size,
        }
        is_best = state.best_global_step == step and not (
            files.is_local or (before and before.step == step)
        )
        if is_best:
            progress.best = BestSave(step)
            metric = self._trainer.args.metric_for_best_model.removeprefix("eval_")
            metadata[f"eval_{metric}"] = float(state.best_metric)
            metadata[progress.best.mark] = time.time()
        elif before and not files.is_local:
            progress.best = BestSave(before.step, before.saves_since + 1)
        handle = self._handle(self._objects(), **self._retention())
        is_unsure = is_best or (files.is_local and progress.pending_best)
        progress.former_best = self._sure_best if is_unsure else None
        progress.is_for_local_save = files.is_local
        earlier, progress.ran_overrides = self.files, True
        try:
            is_last = self._trainer.control.should_training_stop and not files.is_local
            handle = handle.saving_files(files).as_last(is_last)
            save = handle.save_locally if files.is_local else handle.save
            pending = save(step, metadata=metadata)
        finally:  # A save that raises an earlier save's error has still begun.
            self.files, progress.ran_overrides = files, False
            progress.is_for_local_save = False
        if is_best:
            progress.pending_best, self._new_best = pending, self._best_now()
        if earlier and earlier.path != files.path:
            self._tidy(earlier)

    def note_best(self) -> None:
        """Record the best model that training starts with."""
        self._sure_best = self._best_now()

    def _best_now(self) -> BestSoFar:
        state = self._trainer.state
        return BestSoFar(self.progress.best, state.best_metric, state.best_global_step)

    def _settle_best(self) -> None:
        """If an outage has cost the best model's save, go back to the best before."""
        if not (pending := self.progress.pending_best):
            return
        if not self.checkpointer.was_lost(pending):
            self._sure_best = self._new_best
            return
        self._lose_best(pending.step, self._sure_best, "was lost to the outage")

    def _lose_best(self, step: int, sure: BestSoFar, fate: str) -> None:
        state, progress = self._trainer.state, self.progress
        progress.pending_best, progress.best = None, sure.save
        if state.best_global_step == step:
            state.best_metric, state.best_global_step = sure.metric, sure.step
            self.warn(
                "Step %d had the best metric, and %s. %s",
                step,
                fate,
                f"Step {sure.step} counts as the best again."
                if sure.step
                else "The next evaluation counts as the best.",
            )

    def close(self) -> None:
        """Tidy ``output_dir``, once no save is in flight."""
        files, self.files = self.files, None
        if files:
            self._tidy(files)

    def choose(self, asked: str | os.PathLike[str] | Literal[True]) -> str | None:
        """The path that ``resume_from_checkpoint`` means, or None for the newest."""
        if asked is True:
            if self.checkpointer.has_commit():
                return None
            if last := self.last_of_trainer():
                return last
            raise UsageError(
                f"{self._location} holds no checkpoint to resume from. To resume only "
                "if there is one, pass resume_from_checkpoint=trainer.has_checkpoint()."
            )
        path = str(Location.parse(asked))
        if is_trainers_own(path) or (step := self.folders.step_of(path)) is None:
            return path
        if not (os.path.exists(path) or self.checkpointer.has_commit()):
            raise CheckpointNotFoundError(
                f"There is no {path}, and {self._location} holds no checkpoint."
            )
        if self._ends_before(step):
            # get_last_checkpoint finds the folder of a save that was killed.
            self.warn("%s was never committed. Resuming the newest.", path)
            return None
        return self.checkpointer.open(None, step).path

    def peek(self, which: str | None) -> Found:
        """Load the trainer's state and files alone, which takes no model."""
        progress = Progress(self._trainer)
        objects = _with_progress({}, progress, self._is_plain(which))
        with _unlogged():
            return self._load(objects, progress, which, only=list(objects))

    def load_weights_early(self, which: str | None) -> None:
        """Load what fits the bare model. The full load reports on the rest."""
        handle = self._handle({"model": self._trainer.model})
        with _unlogged():
            handle.load(which, only=["model"], strict=False)

    def load(self, which: str | None, peeked: Found) -> Found:
        """Load the checkpoint at ``which``, or the run's newest sound one."""
        self.checkpointer.forget_position()  # or an earlier call's loader would take it
        objects, reference = self._objects(whole=True), trl_state.REFERENCE
        if reference in objects and reference not in peeked.components:
            del objects[reference]
            self.warn(
                "%s holds no reference model, so the one that sync_ref_model updates "
                "starts afresh.",
                peeked.checkpoint.path,
            )
        if peeked.is_plain:
            objects = _with_progress(objects, self.progress, is_plain=True)
            with _without_idle_notes():
                return self._load(objects, self.progress, which, peeked)
        try:
            return self._load(objects, self.progress, which, peeked)
        except MismatchError:
            if not self._trainer.args.save_only_model:
                raise
        found = self._load(self._objects(), self.progress, which, peeked)
        self.warn(
            "%s was saved with save_only_model, so the optimizer and the "
            "learning-rate schedule start afresh.",
            which or self._location,
        )
        return found

    def load_model(self, which: str) -> None:
        with _without_idle_notes():
            self.checkpointer.load(which, only=["model"])

    def find_best(self, found: Found, recorded: str | None) -> str | None:
        """Where the loaded run's best checkpoint is now. The run may have moved."""
        loaded, best = found.checkpoint, self.progress.best
        if found.is_local and best and (former := self.progress.former_best):
            # Its save was on its way to the run, and may never have arrived.
            with suppress(CheckpointNotFoundError, DamagedCheckpointError):
                if (
                    best.mark
                    in (saved := self.checkpointer.open(None, best.step)).metadata
                ):
                    return saved.path
            self._lose_best(best.step, former, "its save never reached the run")
        elif best == BestSave(loaded.step) and not found.is_local:
            return loaded.path
        if recorded is None or is_trainers_own(recorded):
            return recorded
        then, run = Location.parse(recorded), Location.parse(loaded.path).parent
        run = self._location if found.is_local else run
        places = [run / then.name] if run else []
        # The checkpoint must not choose what kind of store is contacted.
        if then.shares_options_with(self._location):
            places.append(then)
        for place in map(str, places):
            if self._exists(place):
                return place
        self.warn("The best checkpoint, %s, is gone. It is ignored.", recorded)
        self.progress.best = None
        return None

    def last_of_trainer(self) -> str | None:
        """The last ``checkpoint-N`` in ``output_dir``, or else in the run's folder."""
        if last := self.folders.last_of_trainer():
            return last
        name = last_of_trainer_in(self.checkpointer.names_in)
        return name and str(self._location / name)

    def _exists(self, path: str) -> bool:
        try:
            self.checkpointer.open(path)
        except CheckpointNotFoundError:
            return False
        except DamagedCheckpointError:  # `load` falls back, or says why it cannot
            pass
        return True

    def _ends_before(self, step: int) -> bool:
        """Whether the run has checkpoints, and all are of earlier steps."""
        steps = self.checkpointer.steps()
        return bool(steps) and max(steps) < step

    def warn(self, message: str, *args: object) -> None:
        if self._trainer.is_world_process_zero():
            logger.warning(message, *args)

    def _is_plain(self, which: str | None) -> bool:
        try:
            objects = self.checkpointer.imported_objects(which)
        except (CheckpointNotFoundError, DamagedCheckpointError):
            return False  # `load` falls back, or says why it cannot
        if objects is not None and _PLAIN not in objects:
            raise CheckpointNotFoundError(
                f"{which or self._location} has no trainer_state.json, so no Trainer "
                "can resume from it. To start from its weights, give them to "
                "from_pretrained, or to the load of an AsyncCheckpointer."
            )
        return objects is not None

    def _load(
        self,
        objects: dict[str, Any],
        progress: Progress,
        which: str | None,
        peeked: Found | None = None,
        only: list[str] | None = None,
    ) -> Found:
        taken: list[tuple[Path, list[str], bool]] = []

        def take(saved: SavedFiles) -> None:
            is_known = peeked and saved.is_of(peeked.checkpoint)
            files = peeked.files if peeked and is_known else self.folders.restore(saved)
            taken.append((files, saved.components, saved.is_local))

        handle = self._handle(objects).loading_files(take)
        loaded = handle.load(which, only=only)
        if loaded is None:
            raise CheckpointNotFoundError(f"{self._location} has no checkpoint left.")
        return Found(loaded, progress, *taken[-1])

    def _tidy(self, files: StepFiles) -> None:
        files.close()
        latest = self.files
        self.folders.remove_local(but=latest.path if latest else None)
        if not (latest and latest.is_local):
            self.folders.rotate()

    def _objects(self, *, whole: bool = False) -> dict[str, Any]:
        trainer = self._trainer
        objects = {"model": trainer.model_wrapped, _OURS: self.progress}
        if trainer.args.save_only_model and not whole:
            return ExactMapping(objects)
        objects["optimizer"] = trainer.optimizer
        objects["scheduler"] = trainer.lr_scheduler
        objects["scaler"] = trainer.accelerator.scaler
        objects[trl_state.REFERENCE] = trl_state.synced_reference(trainer)
        for index, obj in enumerate(trainer.accelerator._custom_objects):
            objects[f"object_{index}" if index else "object"] = obj
        return {name: obj for name, obj in objects.items() if obj is not None}

    def _retention(self) -> dict[str, Any]:
        """Return the retention options. As in ``Trainer``, the best one counts."""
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

    def _handle(self, objects: dict[str, Any], **retention: Any) -> Handle:
        options = self._options | retention
        return Handle(
            objects, str(self._location), before_waiting=self._hurry, **options
        )

    def _hurry(self) -> None:
        if self.files:
            self.files.hurry()


def _with_progress(
    objects: dict[str, Any], progress: Progress, is_plain: bool
) -> dict[str, Any]:
    own = {_PLAIN: PlainProgress(progress)} if is_plain else {_OURS: progress}
    return {name: obj for name, obj in objects.items() if name != _OURS} | own


def _unlogged() -> AbstractContextManager[None]:
    """Drop the log lines of a partial load, which the full load repeats."""
    return _logging_only(lambda text: text.startswith("Still"))


def _without_idle_notes() -> AbstractContextManager[None]:
    return _logging_only(lambda text: not any(note in text for note in _IDLE_NOTES))


@contextmanager
def _logging_only(is_kept: Callable[[str], bool]) -> Iterator[None]:
    thread = threading.get_ident()

    def passes(record: logging.LogRecord) -> bool:
        return record.thread != thread or is_kept(record.getMessage())

    logger.addFilter(passes)
    try:
        yield
    finally:
        logger.removeFilter(passes)
