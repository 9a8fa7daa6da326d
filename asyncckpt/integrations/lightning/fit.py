"""One call of ``fit``, from the load to the last commit, in the order it runs.

A save needs a point at which a batch, its validation and its schedulers are all done,
and the next batch is not yet read. No callback hook lies there, so methods of this
``Trainer``'s loops are wrapped for as long as the call lasts.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from asyncckpt.integrations.interface import rng
from asyncckpt.integrations.lightning import counters
from asyncckpt.integrations.lightning.flags import Flags
from asyncckpt.integrations.lightning.job import TrainerJob
from asyncckpt.integrations.lightning.packages import Patches
from asyncckpt.integrations.lightning.preemption import Preemption
from asyncckpt.integrations.lightning.progress import Progress
from asyncckpt.integrations.lightning.restore import Restore
from asyncckpt.integrations.lightning.resume import Resume
from asyncckpt.integrations.lightning.saver import Saver

_Method = Callable[..., Any]


class FitCall:
    _patches: Patches
    _saver: Saver

    def __init__(self, job: TrainerJob, callback: object) -> None:
        self._job, self._trainer, self._callback = job, job.trainer, callback
        self._loop = job.trainer.fit_loop
        self._progress = Progress(job)
        self._restore = Restore(job, is_fit=True)
        self._preemption = Preemption(job)
        self._resume: Resume | None = None  # until its first epoch is open
        self._has_validated = self._has_ended = False
        self._step = self._batches = 0

    def install(self, patches: Patches) -> None:
        self._patches = patches
        self._job.handle.forget_position()  # of an earlier fit in this process
        self._restore.install(patches)
        self._progress.loaders.install(patches)
        connector = self._trainer._signal_connector
        listen = partial(self._preemption.listen, patches=patches)
        patches.wrap(connector, "register_signal_handlers", listen)
        patches.wrap(self._trainer, "_run_stage", self._run)
        epoch_loop = self._loop.epoch_loop
        for obj, name, wrapper in (
            (self._loop, "on_advance_start", self._start_epoch),
            (epoch_loop, "on_run_start", self._open_epoch),
            (epoch_loop, "on_advance_end", self._end_batch),
            (self._loop, "on_advance_end", self._end_epoch),
            (self._loop, "on_run_end", self._end_training),
        ):
            patches.wrap(obj, name, partial(self._unless_tuning, wrapper))

    def _run(self, original: _Method) -> Any:
        trainer, progress = self._trainer, self._progress
        with self._job.handle:
            progress.flags = flags = Flags(self._job.module)
            self._restore.load_tensors(lambda s: flags.load_state_dict(s["flags"]))
            if self._restore.source:
                self._resume = Resume(progress, self._restore)
                self._resume.before_training()
                # It would give callbacks and metrics one validation too many.
                self._patches.wrap(trainer, "_run_sanity_check", lambda _: None)
            self._restore.checkpoint = {}
            self._saver = Saver(progress, self._patches)
            result = original()
            self._saver.finish()  # A job with no step left may have resumed locally.
            return result

    def _unless_tuning(self, wrapper: _Method, original: _Method, *args: Any) -> None:
        """A ``LearningRateFinder`` runs the loops for its search, without callbacks."""
        if self._callback in self._trainer.callbacks:
            wrapper(original, *args)
        elif wrapper == self._open_epoch:
            iter(*args)  # Until now the loaders were hidden from it.
            original(*args)
        else:
            original(*args)

    def _start_epoch(self, original: _Method) -> None:
        if self._has_ended:  # A hook has taken `should_stop` back.
            self._has_ended = False
            self._progress.end_epoch()
        if self._resume:
            self._resume.start_epoch(original, self._patches)
        else:
            self._progress.epoch_start = counters.moment(self._trainer)
            original()

    def _open_epoch(self, original: _Method, fetcher: Any) -> None:
        (self._resume or self._progress.loaders).open_epoch(original, fetcher)
        self._resume = None
        self._step, self._batches = self._trainer.global_step, self._batches_done

    def _end_batch(self, original: _Method, fetcher: Any) -> None:
        trainer, epoch_loop = self._trainer, self._loop.epoch_loop
        if self._batches != self._batches_done:
            self._saver.note_batch(has_counted_step=trainer.global_step != self._step)
        self._step, self._batches = trainer.global_step, self._batches_done
        validated = epoch_loop.val_loop.batch_progress.total.completed
        # A job that is stopped validates once more, which must not change its resume.
        is_extra = trainer.should_stop and not self._is_validation_due(fetcher)
        with rng.unchanged(trainer.strategy.root_device) if is_extra else nullcontext():
            original(fetcher)
        self._has_validated = (
            validated != epoch_loop.val_loop.batch_progress.total.completed
        )
        if not epoch_loop._num_ready_batches_reached():
            # The epoch's hooks follow, but a job with a higher limit goes on from here.
            self._has_ended = epoch_loop.done
            self._pass_save_point()

    def _end_epoch(self, original: _Method) -> None:
        self._progress.logged.restore_rest()
        original()
        if not self._has_ended:
            self._progress.end_epoch()
            self._pass_save_point()

    def _end_training(self, original: _Method) -> None:
        self._saver.finish()
        original()

    def _pass_save_point(self) -> None:
        self._saver.maybe_save(
            has_validated=self._has_validated, is_last=self._has_ended
        )
        self._has_validated = False
        if self._job.handle.preempted:
            self._saver.finish()
            self._preemption.exit()

    @property
    def _batches_done(self) -> int:
        return int(self._loop.epoch_loop.batch_progress.total.completed)

    def _is_validation_due(self, fetcher: Any) -> bool:
        with Patches() as patches:
            patches.set(self._trainer, "should_stop", False)
            return bool(self._loop.epoch_loop._should_check_val_fx(fetcher))
