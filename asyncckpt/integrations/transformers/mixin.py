"""The methods of ``Trainer`` that touch a checkpoint, in the order they are called."""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import get_last_checkpoint

from asyncckpt.checkpointer import AsyncCheckpointer
from asyncckpt.errors import UsageError
from asyncckpt.integrations.transformers import epochs, refusals
from asyncckpt.integrations.transformers.checkpoints import Checkpoints, is_trainers_own
from asyncckpt.state import rng
from asyncckpt.storage import Location

# `push_to_hub` leaves out what begins with an underscore.
_DEFAULT_FOLDER = "_async-checkpoints"

if TYPE_CHECKING:
    _Trainer = Trainer
else:
    _Trainer = object


class _Resume:
    """A resume from one of our checkpoints: ``which``, or else the run's newest."""

    def __init__(self, which: str | None) -> None:
        self.which = which
        self.init_state: Callable[[str], tuple[int, int]]
        self.epoch = self.skip = 0
        self.rng: dict[str, Any] | None = None

    def __index__(self) -> int:
        # Trainer asks for its first epoch before there is a model to load into, and
        # only the load tells which checkpoint is sound. It needs the number later.
        return self.epoch


class AsyncCheckpointMixin(_Trainer):  # type: ignore[misc,valid-type]
    """Makes a ``Trainer`` save its checkpoints in the background.

    Put it first: ``class MyTrainer(AsyncCheckpointMixin, SFTTrainer)``. The training
    arguments say when to save and what to keep, as ever.

    Args:
        checkpoint_path: The run's folder or fsspec URL. By default
            ``_async-checkpoints`` in ``output_dir``.
        checkpoint_options: For the ``AsyncCheckpointer``: ``storage_options``,
            ``keep_every``, ``every``, ``preemption_signals``, ``overlap``,
            ``timeout``, ``arrival_timeout`` and ``on_commit``.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refusals.check_class(cls, AsyncCheckpointMixin)

    def __init__(
        self,
        *args: Any,
        checkpoint_path: str | os.PathLike[str] | None = None,
        checkpoint_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.__given = None
        if checkpoint_path is not None:
            self.__given = str(Location.parse(checkpoint_path))
        self.__options = refusals.check_options(checkpoint_options)
        self.__current: Checkpoints | None = None
        self.__resume: _Resume | None = None
        self.__last_step = 0
        self.control: Any  # Trainer sets it
        super().__init__(*args, **kwargs)

    @property
    def checkpointer(self) -> AsyncCheckpointer:
        """For its ``path``, ``metrics`` and ``preempted``, and to ``wait``."""
        return self.__checkpoints.checkpointer

    def has_checkpoint(self) -> bool:
        """Whether ``train(resume_from_checkpoint=True)`` has one to resume from."""
        return self.__checkpoints.exists() or self.__last_of_trainer() is not None

    def train(
        self,
        resume_from_checkpoint: str | os.PathLike[str] | bool | None = None,
        trial: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """As ``Trainer.train``. It returns once the last checkpoint is committed.

        ``resume_from_checkpoint`` may also be a run's folder, or a URL.
        """
        refusals.check_arguments(self.args, self.__path)
        refusals.check_training(self, AsyncCheckpointMixin, trial)
        self.__current = None  # the arguments may have changed
        with self.checkpointer:
            own, self.__resume = self.__choose(resume_from_checkpoint)
            if self.__resume and self.args.auto_find_batch_size:
                metadata = self.__checkpoints.open(self.__resume.which).metadata
                self._train_batch_size = metadata["train_batch_size"]
            return super().train(own, trial, *args, **kwargs)

    @property
    def __path(self) -> str:
        return self.__given or os.path.join(self.args.output_dir, _DEFAULT_FOLDER)

    @property
    def __checkpoints(self) -> Checkpoints:
        if self.__current is None:
            self.__current = Checkpoints(self, self.__path, self.__options)
        return self.__current

    def __last_of_trainer(self) -> str | None:
        folder = self.args.output_dir
        return get_last_checkpoint(folder) if os.path.isdir(folder) else None

    def __choose(
        self, asked: str | os.PathLike[str] | bool | None
    ) -> tuple[str | None, _Resume | None]:
        """A folder for ``Trainer`` to resume from, or a checkpoint of ours."""
        if asked is None or asked is False:
            return None, None
        if asked is True:
            if self.__checkpoints.exists():
                return None, _Resume(None)
            if last := self.__last_of_trainer():
                return last, None
            raise UsageError(
                f"{self.checkpointer.path} holds no checkpoint to resume from. To "
                "resume only if there is one, pass "
                "resume_from_checkpoint=trainer.has_checkpoint()."
            )
        path = str(Location.parse(asked))
        return (path, None) if is_trainers_own(path) else (None, _Resume(path))

    def _validate_args(self) -> None:
        super()._validate_args()
        refusals.check_arguments(self.args, self.__path)  # before a Hub repo is made

    def _init_training_state(
        self,
        max_steps: int,
        per_epoch: int,
        num_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> Any:
        init = partial(super()._init_training_state, max_steps, per_epoch, num_epochs)
        start = init(resume_from_checkpoint, trial)
        if self.__resume is None:
            return start
        self.__resume.init_state = lambda folder: init(folder, trial)
        return self.__resume, 0

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(*args, **kwargs)
        self.__checkpoints.attach()
        if self.__resume:
            self.__load(self.__resume, loader)
        self.__last_step = self.state.global_step
        return model, loader

    def __load(self, resume: _Resume, loader: Any) -> None:
        checkpoints, progress = self.__checkpoints, self.__checkpoints.progress
        loaded = checkpoints.load(resume.which)
        resume.rng = rng.capture(self.args.device)  # callbacks may draw before we train
        state = progress.loaded_state()
        best = checkpoints.find_best(loaded, state.pop("best_model_checkpoint"))
        with tempfile.TemporaryDirectory(prefix="asyncckpt-") as folder:
            Path(folder, TRAINER_STATE_NAME).write_text(json.dumps(state))
            resume.epoch, resume.skip = resume.init_state(folder)
        self.state.best_model_checkpoint = best
        self.control.should_save = False
        position = progress.position
        if (
            position
            and position.shape == epochs.shape_of(self, loader)
            and self.__can_follow(loader)
            and not self.args.ignore_data_skip
        ):
            resume.epoch, resume.skip = position.start
        else:
            progress.position = None

    def __can_follow(self, loader: Any) -> bool:
        """Whether the loader is accelerate's, and no subclass has its own way in."""
        return any(loader is each for each in self.accelerator._dataloaders) and (
            not refusals.overriders(
                self, AsyncCheckpointMixin, "get_resumed_dataloader"
            )
        )

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # it had finished
            self.control.should_training_stop = True
            return
        if resume := self.__resume:
            kwargs.update(
                resume_from_checkpoint=self.checkpointer.path,
                epochs_trained=resume.epoch,
                steps_trained_in_current_epoch=resume.skip,
            )
        is_first = epoch == kwargs["epochs_trained"]
        skips = is_first and kwargs["steps_trained_in_current_epoch"] > 0
        loader = self.__loader_for(train_dataloader, epoch, skips)
        super()._run_epoch(epoch=epoch, train_dataloader=loader, **kwargs)

    def __loader_for(self, loader: Any, epoch: int, skips: bool) -> Any:
        checkpointer, progress = self.checkpointer, self.__checkpoints.progress
        if skips and progress.position:
            self._load_rng_state(None)  # `batches` needs it before the first batch
        elif not skips and self.__can_follow(loader):
            fresh = epochs.Position(epochs.shape_of(self, loader), epoch, 0)
            progress.position = epochs.enter_epoch(
                checkpointer, loader, progress.position, fresh
            )
        else:  # Trainer finds the place by the step, now and after the next resume
            epochs.forget_position(checkpointer)
            return loader
        return epochs.Epoch(checkpointer, loader, progress.position)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, epochs.Epoch):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self.__resume is None:
            super()._load_rng_state(checkpoint)
        elif state := self.__resume.rng:
            self.__resume.rng = None
            rng.restore(state, self.args.device)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer calls this after each update, and once more at an epoch's end."""
        checkpoints, control = self.__checkpoints, self.control
        if checkpoints.checkpointer.preempted:
            return  # the uninterrupted run would not evaluate here
        ends_epoch = self.state.global_step == self.__last_step
        self.__last_step = self.state.global_step
        if position := checkpoints.progress.position:
            is_cut_short = control.should_training_stop and not position.spent
            position.over = control.should_epoch_stop or (
                ends_epoch and not is_cut_short
            )
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if ends_epoch or not checkpoints.has_schedule:
            return
        if checkpoints.save(if_due=True):
            self.control = self.callback_handler.on_save(
                self.args, self.state, self.control
            )
            self.control.should_training_stop |= checkpoints.checkpointer.preempted

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.__checkpoints.save()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self.checkpointer.wait()
        self.__checkpoints.progress.name_best()
        # With a limit of 1, Trainer would delete its old checkpoint-N folders.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        try:
            return super()._finalize_training(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit

    def _load_best_model(self) -> None:
        best = self.state.best_model_checkpoint
        if self.checkpointer.preempted:
            return
        if is_trainers_own(best):
            super()._load_best_model()
        else:
            self.checkpointer.load(best, only=["model"])


class AsyncCheckpointTrainer(AsyncCheckpointMixin, Trainer):  # type: ignore[misc]
    """A ``Trainer`` that saves its checkpoints in the background."""
