"""Decides at each point between two batches whether to save, and saves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from asyncckpt import PendingSave
from asyncckpt.integrations.interface import Due, format_truncated, logger, score
from asyncckpt.integrations.lightning.packages import Patches
from asyncckpt.integrations.lightning.progress import Progress


class Saver:
    def __init__(self, progress: Progress) -> None:
        self._progress, self._job = progress, progress.job
        self._trainer, self._best = self._job.trainer, self._job.settings.best
        self._has_updated = True  # in the latest batch
        self._is_owed = False  # A save is due as soon as no gradients are pending.
        self._is_unsaved = False  # The run lacks the state as it is now.
        self._pending: PendingSave | None = None
        self._pending_score: float | None = None
        self._seen: dict[str, Any] = {}  # the logged metrics as of the last point
        self._metrics: dict[str, Any] = {}  # those that were new at that point
        self._has_validated = self._has_warned = False

    def start(self) -> None:
        self._seen = dict(self._trainer.callback_metrics)
        self._job.handle.expect_late_metric()
        self._is_unsaved = self._job.handle.lacks_resumed_step

    def note_batch(self, *, has_updated: bool) -> None:
        self._has_updated, self._is_unsaved = has_updated, True

    def maybe_save(self, *, has_validated: bool, is_last: bool = False) -> None:
        """Call it after a batch and its validation, or else after the epoch's end."""
        job, is_epoch_end = self._job, self._progress.epoch_start is None
        # Only a value that was logged just now belongs to these weights.
        latest = self._trainer.callback_metrics
        self._metrics = {k: v for k, v in latest.items() if v is not self._seen.get(k)}
        self._seen, self._has_validated = (
            dict(latest),
            self._has_validated or has_validated,
        )
        self._is_owed |= is_epoch_end and job.settings.options.get("every") is None

        due = Due.NONE
        if not self._is_accumulating():
            due = job.handle.due(self._trainer.global_step)
            due = Due.DURABLE if self._is_owed else due
        new_best = self._new_best() if has_validated or is_epoch_end else None
        if due is Due.DURABLE or new_best is not None or is_last:
            self._save(new_best, is_last=is_last)
        elif due is Due.LOCAL:
            with self._state():
                job.handle.save_locally(
                    self._trainer.global_step, metadata=self._metadata()
                )
        self._log_metrics()
        if is_last:
            self.finish()

    def finish(self) -> None:
        """Commit the last state, before ``on_train_end`` can change it."""
        handle = self._job.handle
        if self._is_unsaved or (self._pending and handle.was_lost(self._pending)):
            self._save(None, is_last=True)
        handle.wait()
        self._pending = None

    def _save(self, new_best: float | None, *, is_last: bool) -> None:
        handle, lost = self._job.handle, self._pending_score
        if self._pending and lost is not None and handle.was_lost(self._pending):
            self._scores[:] = [each for each in self._scores if each != lost]
        if new_best is not None and self._best:
            self._scores[:] = sorted([*self._scores, new_best])[: self._best.count]
        self._is_owed = self._is_accumulating()  # The newest should be an exact one.
        with self._state():
            self._pending = handle.as_last(is_last).save(
                self._trainer.global_step, metadata=self._metadata()
            )
        self._pending_score, self._is_unsaved = new_best, False

    @contextmanager
    def _state(self) -> Iterator[None]:
        job, lacks_gradients = self._job, self._is_accumulating()
        job.find_objects()
        job.values.state = self._progress.state_dict(lacks_gradients=lacks_gradients)
        with Patches() as patches:
            patches.callback(job.values.load_state_dict, {})
            if lacks_gradients and (engine := self._engine):
                patches.set(
                    engine, "micro_steps", engine.micro_steps - self._micro_steps
                )
            yield

    @property
    def _engine(self) -> Any:
        return getattr(self._trainer.strategy, "deepspeed_engine", None)

    @property
    def _micro_steps(self) -> int:
        """Those since DeepSpeed's last update. Its count goes on across epochs."""
        engine = self._engine
        return int(engine.micro_steps % engine.gradient_accumulation_steps())

    def _is_accumulating(self) -> bool:
        return bool(self._micro_steps) if self._engine else not self._has_updated

    @property
    def _scores(self) -> list[float]:
        assert self._best
        rule = f"{self._best.mode} {self._best.metric}"
        return self._progress.best_scores.setdefault(rule, [])

    def _new_best(self) -> float | None:
        """Return the score if it is among the best. Rank 0's value decides."""
        if not (best := self._best):
            return None
        self._warn_if_never_logged(best.metric)
        value = self._trainer.strategy.broadcast(score(best, self._metadata()))
        scores = self._scores
        if value is None or (
            len(scores) >= best.count and value >= scores[best.count - 1]
        ):
            return None
        return float(value)

    def _warn_if_never_logged(self, metric: str) -> None:
        trainer = self._trainer
        is_late = self._has_validated or not trainer.enable_validation
        if metric in self._seen or self._has_warned or not trainer.is_global_zero:
            return
        if is_late and self._progress.epoch_start is None:
            self._has_warned = True
            logger.warning(
                "keep_best ranks by %r, which has not been logged, so no checkpoint "
                "is kept as the best. Pass it to self.log, or name one of: %s.",
                metric,
                format_truncated(self._seen) or "(nothing was logged)",
            )

    def _metadata(self) -> dict[str, Any]:
        numbers = {
            name: value.item()
            for name, value in self._metrics.items()
            if isinstance(value, Tensor) and value.numel() == 1
        }
        first = self._best.metric if self._best else None
        # `asyncckpt ls` shows the first few.
        ordered = dict(sorted(numbers.items(), key=lambda item: item[0] != first))
        return {"epoch": self._trainer.current_epoch, **ordered}

    def _log_metrics(self) -> None:
        trainer = self._trainer
        steps, every = (
            trainer.fit_loop.epoch_loop._batches_that_stepped,
            trainer.log_every_n_steps,
        )
        if not (every and trainer.loggers and self._has_updated) or steps % every:
            return
        if metrics := self._job.handle.metrics:
            for each in trainer.loggers:
                each.log_metrics(metrics, step=steps - 1)
