"""The methods of ``Trainer`` that touch a checkpoint, in the order they are called."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from transformers import Trainer

from asyncckpt import AsyncCheckpointer
from asyncckpt.integrations.interface import Due, Location
from asyncckpt.integrations.transformers import epochs, refusals, trl_state
from asyncckpt.integrations.transformers.best_model import BestModel
from asyncckpt.integrations.transformers.checkpoints import Checkpoints
from asyncckpt.integrations.transformers.folders import is_trainers_own
from asyncckpt.integrations.transformers.overrides import intercepted, overriders
from asyncckpt.integrations.transformers.plain_formats import PlainFolder
from asyncckpt.integrations.transformers.plain_place import PlainPlace
from asyncckpt.integrations.transformers.resume import Resume
from asyncckpt.integrations.transformers.saver import Saver
from asyncckpt.integrations.transformers.shim import put_before_trainer

# `push_to_hub` leaves out what begins with an underscore.
_DEFAULT_FOLDER = "_async-checkpoints"
_LOGGED = "checkpoint/time_lost_share", "checkpoint/age_seconds"

if TYPE_CHECKING:
    _Trainer = Trainer
else:
    _Trainer = object


class AsyncCheckpointMixin(_Trainer):  # type: ignore[misc,valid-type]
    """Makes a ``Trainer`` save its checkpoints in the background.

    Put it first: ``class MyTrainer(AsyncCheckpointMixin, SFTTrainer)``. The training
    arguments say when to save and what to keep, as ever.

    Args:
        checkpoint_path: The run's folder or fsspec URL. By default
            ``_async-checkpoints`` in ``output_dir``.
        checkpoint_options: For the ``AsyncCheckpointer``: ``storage_options``,
            ``keep_every``, ``every``, ``preemption_signals``, ``overlap``,
            ``host_memory``, ``timeout``, ``arrival_timeout``, ``max_outage``,
            ``local`` and ``on_commit``.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        refusals.check_class(cls, AsyncCheckpointMixin)
        put_before_trainer(cls)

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
        self.__saver: Saver | None = None
        self._async_resume: Resume | None = None
        self._async_best: BestModel | None = None
        self._async_plain: PlainPlace | None = None
        self.__last_step = 0
        self.control: Any  # Trainer sets it
        # On the instance, so that it also encloses overrides in front of the mixin.
        self.__dict__["_save_checkpoint"] = partial(_call_save_checkpoint, self)
        super().__init__(*args, **kwargs)

    @property
    def checkpointer(self) -> AsyncCheckpointer:
        """For its ``path``, ``metrics`` and ``preempted``, and to ``wait``."""
        return self._async_checkpoints.checkpointer

    def has_checkpoint(self) -> bool:
        """Whether ``train(resume_from_checkpoint=True)`` has one to resume from."""
        checkpoints = self._async_checkpoints
        return bool(
            checkpoints.checkpointer.has_commit() or checkpoints.last_of_trainer()
        )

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
        refusals.check_training(self, trial)
        self.__current = self.__saver = None  # the arguments may have changed
        checkpoints = self._async_checkpoints
        with ExitStack() as stack:
            stack.callback(checkpoints.close)
            stack.enter_context(checkpoints.checkpointer)
            on_save = self._async_saver.call_on_save
            stack.enter_context(intercepted(self.callback_handler, "on_save", on_save))
            on_log = partial(_log_costs, checkpoints)
            stack.enter_context(intercepted(self.callback_handler, "on_log", on_log))
            checkpoints.folders.choose_keepers()
            folder = None
            if resume_from_checkpoint not in (None, False):
                folder = self.__open(resume_from_checkpoint, stack)
            return super().train(folder, trial, *args, **kwargs)

    @property
    def __path(self) -> str:
        return self.__given or os.path.join(self.args.output_dir, _DEFAULT_FOLDER)

    @property
    def _async_checkpoints(self) -> Checkpoints:
        if self.__current is None:
            self.__current = Checkpoints(self, self.__path, self.__options)
        return self.__current

    @property
    def _async_saver(self) -> Saver:
        if self.__saver is None:
            self.__saver = Saver(self, self._async_checkpoints)
        return self.__saver

    def __open(self, asked: Any, stack: ExitStack) -> str:
        """Begin a resume, and return the folder that ``Trainer`` is given."""
        checkpoints = self._async_checkpoints
        path = checkpoints.choose(asked)
        stack.callback(setattr, self, "_async_plain", None)
        if path and is_trainers_own(path):
            plain = PlainFolder(self, path)
            if plain.is_for_trainer():
                if missing := plain.missing():
                    checkpoints.warn(
                        "%s has no %s, so the optimizer and the schedule start afresh.",
                        path,
                        missing[0],
                    )
                self._async_plain = PlainPlace(self, path, plain.ranks, by_trainer=True)
                return path
        resume = self._async_resume = Resume(self, checkpoints, path)
        stack.callback(setattr, self, "_async_resume", None)
        stack.enter_context(resume.opened())
        if ranks := resume.plain_ranks:
            self._async_plain = PlainPlace(self, resume.folder, ranks, by_trainer=False)
        return resume.folder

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
        init = partial(
            super()._init_training_state,
            max_steps,
            per_epoch,
            num_epochs,
            resume_from_checkpoint,
            trial,
        )
        if resume_from_checkpoint is None:  # A subclass may have declined the resume.
            self._async_resume = self._async_plain = None
        start = init()
        if self._async_plain:
            start = self._async_plain.start(*start, is_stream=num_epochs == sys.maxsize)
        if not (resume := self._async_resume):
            return start
        resume.init_state = init
        resume.epoch, resume.skip = start
        return resume, 0

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        model, loader = super()._prepare_for_training(*args, **kwargs)
        batching = epochs.batching_of(self, loader)
        if self._async_resume:
            self.__find_place(self._async_resume, loader, batching)
        if plain := self._async_plain:
            for loss in plain.losses(loader, batching):
                self._async_checkpoints.warn("%s", loss)
        self._async_checkpoints.progress.batching = batching
        self._async_checkpoints.note_best()
        self.__last_step = self.state.global_step
        return model, loader

    def __find_place(
        self, resume: Resume, loader: Any, batching: epochs.Batching
    ) -> None:
        """Take the saved position if it fits. Otherwise Trainer skips by the step."""
        checkpoints, shape = self._async_checkpoints, epochs.shape_of(self, loader)
        progress = checkpoints.progress
        position, saved = progress.position, progress.batching
        same_data = False
        if self.args.ignore_data_skip:
            position = None
        elif saved and saved.global_batch != batching.global_batch:
            position = None
            checkpoints.warn(
                "The global batch was %d at the save and is now %d. Trainer finds its "
                "place from the step, so samples are repeated or missed. To go on from "
                "the same sample, restore it with gradient_accumulation_steps or "
                "per_device_train_batch_size.",
                saved.global_batch,
                batching.global_batch,
            )
        elif not (position and self.__can_follow(loader)):
            position = None
        elif position.shape == shape:
            same_data = True
        elif (
            saved == batching
            and batching.is_measured
            and checkpoints.checkpointer.give_position(loader)
        ):
            position = epochs.refitted(position, shape)
        else:
            position = None
        progress.position = position
        if position:
            resume.epoch, resume.skip = position.start
        generation, progress.generation = progress.generation, None
        if trl_state.restore_generation(self, generation, same_data=same_data):
            self._async_checkpoints.warn(
                "Step %d lies inside a generation cycle, whose completions could not "
                "be restored. They are generated anew, so the run will differ from "
                "the uninterrupted one.",
                self.state.global_step,
            )

    def __can_follow(self, loader: Any) -> bool:
        """Whether the loader is accelerate's, and no subclass has its own way in."""
        return any(loader is each for each in self.accelerator._dataloaders) and (
            not overriders(self, "get_resumed_dataloader")
        )

    def _run_epoch(self, *, epoch: int, train_dataloader: Any, **kwargs: Any) -> None:
        if self.state.global_step >= self.state.max_steps:  # it had finished
            self.control.should_training_stop = True
            return
        if resume := self._async_resume:
            kwargs.update(
                epochs_trained=resume.epoch,
                steps_trained_in_current_epoch=resume.skip,
            )
        is_first = epoch == kwargs["epochs_trained"]
        skip = kwargs["steps_trained_in_current_epoch"] if is_first else 0
        loader = self.__loader_for(train_dataloader, epoch, skip)
        super()._run_epoch(epoch=epoch, train_dataloader=loader, **kwargs)

    def __loader_for(self, loader: Any, epoch: int, skip: int) -> Any:
        checkpoints = self._async_checkpoints
        checkpointer, progress = checkpoints.checkpointer, checkpoints.progress
        reads_up_to_it = self._async_plain and self._async_plain.enters_stream
        if skip and progress.position and (resume := self._async_resume):
            self._load_rng_state(resume.folder)  # `batches` needs it before it begins
        elif (reads_up_to_it or not skip) and self.__can_follow(loader):
            fresh = epochs.Position(epochs.shape_of(self, loader), epoch, 0)
            progress.position = epochs.enter_epoch(
                checkpointer, loader, progress.position, fresh
            )
            if skip:
                epochs.Epoch(checkpointer, loader, fresh).skip(skip)
        else:  # Trainer skips by the step, now and after the next resume.
            checkpointer.forget_position()
            return loader
        return epochs.Epoch(checkpointer, loader, progress.position)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, epochs.Epoch):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer calls this after each update, and once more at an epoch's end."""
        checkpoints, control = self._async_checkpoints, self.control
        if checkpoints.checkpointer.preempted:
            return  # the uninterrupted run would not evaluate here
        ends_epoch = self.state.global_step == self.__last_step
        self.__last_step = self.state.global_step
        if position := checkpoints.progress.position:
            is_cut_short = control.should_training_stop and not position.spent
            position.over = control.should_epoch_stop or (
                ends_epoch and not is_cut_short
            )
        saver, step = self._async_saver, self.state.global_step
        with saver.holding_commit():
            super()._maybe_log_save_evaluate(*args, **kwargs)
        due = Due.NONE if ends_epoch else checkpoints.checkpointer.due(step)
        if checkpoints.lacks_last_step():
            due = Due.DURABLE
        if due is not Due.NONE:
            self.__save_on_schedule(is_local=due is Due.LOCAL)
            self.control.should_training_stop |= checkpoints.checkpointer.preempted

    def __save_on_schedule(self, *, is_local: bool) -> None:
        with self._async_saver.holding_commit():
            self._async_saver.save_on_schedule(is_local=is_local)
            self.control = self.callback_handler.on_save(
                self.args, self.state, self.control
            )

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        with self._async_saver.replacing_trainers_files():
            super()._save_checkpoint(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._async_checkpoints.checkpointer.lacks_resumed_step:
            if resume := self._async_resume:  # There may have been no step left to run.
                resume.load_rng()
            self.__save_on_schedule(is_local=False)
        self.checkpointer.wait()
        self._async_checkpoints.progress.name_best()
        # With a limit of 1, Trainer would delete its old checkpoint-N folders.
        limit, self.args.save_total_limit = self.args.save_total_limit, None
        best = self._async_best = BestModel(self, self._async_checkpoints)
        try:
            with intercepted(self, "_load_best_model", best.call):
                return super()._finalize_training(*args, **kwargs)
        finally:
            self.args.save_total_limit = limit


def _log_costs(
    checkpoints: Checkpoints,
    on_log: Any,
    args: Any,
    state: Any,
    control: Any,
    logs: dict[str, Any],
    **kwargs: Any,
) -> Any:
    """Add to what callbacks report. ``log_history`` is saved state, so it gets none."""
    if "loss" in logs:
        metrics = checkpoints.checkpointer.metrics
        logs.update({key: metrics[key] for key in _LOGGED if key in metrics})
    return on_log(args, state, control, logs, **kwargs)


def _call_save_checkpoint(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    return trainer._async_saver.call_save_checkpoint(*args, **kwargs)


class AsyncCheckpointTrainer(AsyncCheckpointMixin, Trainer):  # type: ignore[misc]
    """A ``Trainer`` that saves its checkpoints in the background."""
