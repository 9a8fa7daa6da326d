"""Decides at each point between two batches whether to save, and saves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from asyncckpt import PendingSave
from asyncckpt.integrations.interface import Due, logger
from asyncckpt.integrations.lightning.accumulation import Accumulation
from asyncckpt.integrations.lightning.best import BestScores
from asyncckpt.integrations.lightning.packages import Patches
from asyncckpt.integrations.lightning.progress import Progress


class Saver:
    """Make it once the job is loaded."""

    def __init__(self, progress: Progress, patches: Patches) -> None:
        self._progress, self._job = progress, progress.job
        self._trainer, rule = self._job.trainer, self._job.settings.best
        self._every = self._job.settings.options.get("every")
        self._best = rule and BestScores(progress, rule)
        self._job.handle.expect_late_metric()
        self._accumulation = Accumulation(self._trainer)
        self._accumulation.watch(patches)
        self._pending: PendingSave | None = None
        # The run lacks the state as it is now.
        self._is_unsaved = self._job.handle.lacks_resumed_step
        # A save is due as soon as no gradients are pending.
        self._is_owed = False
        self._could_save_in_epoch = self._has_validated = False
        # The logged metrics as of the last point, and those that were new there.
        self._seen: dict[str, Any] = dict(self._trainer.callback_metrics)
        self._fresh: dict[str, Any] = {}

    def note_batch(self, *, has_counted_step: bool) -> None:
        self._accumulation.end_batch(has_counted_step=has_counted_step)

    def maybe_save(self, *, has_validated: bool, is_last: bool) -> None:
        """Call it after a batch and its validation, or else after the epoch's end."""
        trainer, is_epoch_end = self._trainer, self._progress.epoch_start is None
        # Only a value that was logged just now belongs to these weights.
        latest = trainer.callback_metrics
        self._fresh = {k: v for k, v in latest.items() if v is not self._seen.get(k)}
        self._seen, self._is_unsaved = dict(latest), True
        self._has_validated |= has_validated

        due, new_best = self._due(is_epoch_end=is_epoch_end), None
        # With an interval in time, each rank validates by its own clock.
        is_timed = getattr(trainer, "_val_check_time_interval", None) is not None
        if self._best and (has_validated or is_epoch_end or is_timed):
            new_best = self._best.admit(self._metadata())
        if due is Due.DURABLE or new_best is not None or is_last:
            pending = self._save(is_last=is_last)
            if self._best and new_best is not None:
                self._best.follow(pending, new_best)
        elif due is Due.LOCAL:
            with self._state():
                self._job.handle.save_locally(
                    trainer.global_step, metadata=self._metadata()
                )
        self._log_metrics()
        if is_epoch_end:
            self._warn_of_idle_options()
        if is_last:
            self.finish()

    def finish(self) -> None:
        """Commit the last state, before ``on_train_end`` can change it."""
        handle = self._job.handle
        if self._is_unsaved:
            self._save(is_last=True)
        elif (lost := self._pending) and handle.was_lost(lost):
            again = self._save(is_last=True)
            if self._best:
                self._best.follow_instead(lost, again)
        handle.wait()
        self._pending = None
        if self._best:
            self._best.forget_lost_saves()

    def _due(self, *, is_epoch_end: bool) -> Due:
        self._is_owed |= is_epoch_end and self._every is None
        can_save = not self._accumulation.is_pending
        # A job in which some gradient is always pending must not go unsaved.
        must_save = is_epoch_end and not self._could_save_in_epoch
        self._could_save_in_epoch = not is_epoch_end and (
            can_save or self._could_save_in_epoch
        )
        if self._accumulation.holds_up_saves and not must_save:
            return Due.NONE
        due = self._job.handle.due(self._trainer.global_step)
        return Due.DURABLE if self._is_owed and (can_save or is_epoch_end) else due

    def _save(self, *, is_last: bool) -> PendingSave:
        self._is_owed = self._accumulation.is_pending  # The newest should be exact.
        if self._best and self._pending and self._is_unsaved:
            # This save must not record the score of a best that an outage has cost.
            self._job.handle.was_lost(self._pending)
            self._best.forget_lost_saves()
        with self._state():
            self._pending = self._job.handle.as_last(is_last).save(
                self._trainer.global_step, metadata=self._metadata()
            )
        self._is_unsaved = False
        return self._pending

    @contextmanager
    def _state(self) -> Iterator[None]:
        job, lacks_gradients = self._job, self._accumulation.is_pending
        job.find_objects()
        job.values.state = self._progress.state_dict(lacks_gradients=lacks_gradients)
        with Patches() as patches:
            patches.callback(job.values.load_state_dict, {})
            self._accumulation.hide(patches)
            yield

    def _metadata(self) -> dict[str, Any]:
        numbers = {
            name: value.item()
            for name, value in self._fresh.items()
            if isinstance(value, Tensor) and value.numel() == 1
        }
        rule = self._job.settings.best
        # `asyncckpt ls` shows only the first few.
        names = sorted(numbers, key=lambda name: not (rule and name == rule.metric))
        return {"epoch": self._trainer.current_epoch} | {n: numbers[n] for n in names}

    def _warn_of_idle_options(self) -> None:
        trainer = self._trainer
        if self._best and (self._has_validated or not trainer.enable_validation):
            self._best.warn_unless_logged()
        if isinstance(self._every, int) and not trainer.global_step:
            self._every, self._is_owed = None, True
            if trainer.is_global_zero:
                logger.warning(
                    "global_step is still 0 after an epoch, so each epoch's end is "
                    "saved instead. Step the optimizers of self.optimizers(), or give "
                    "every a timedelta."
                )

    def _log_metrics(self) -> None:
        trainer, every = self._trainer, self._trainer.log_every_n_steps
        steps = trainer.fit_loop.epoch_loop._batches_that_stepped
        if not (every and trainer.loggers) or steps % every:
            return
        metrics = self._job.handle.metrics
        if metrics and not self._accumulation.holds_up_saves:
            for each in trainer.loggers:
                each.log_metrics(metrics, step=steps - 1)
