"""Brings Lightning's loops back to the point of a save."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from asyncckpt.integrations.interface import digest_of, logger, rng
from asyncckpt.integrations.lightning import counters, hooks, pruning
from asyncckpt.integrations.lightning.job import VALUES
from asyncckpt.integrations.lightning.packages import Patches, callbacks_of, overrides
from asyncckpt.integrations.lightning.progress import Progress
from asyncckpt.integrations.lightning.restore import Restore

# Lightning updates these itself as an epoch starts.
_COUNTERS = ("loops", "epoch", "global_step")


class Resume:
    """Make it once the job is loaded. Its methods are in the order of their calls."""

    def __init__(self, progress: Progress, restore: Restore) -> None:
        assert restore.source
        self._progress, self._restore, self._source = progress, restore, restore.source
        self._job, self._trainer = progress.job, progress.job.trainer
        self._saved, self._job.values.state = self._job.values.state, {}
        self._device = self._trainer.strategy.root_device
        self._counters = restore.checkpoint["loops"]["fit_loop"]
        self._is_same_world = self._source.world_size == self._trainer.world_size
        self._rng = rng.capture(self._device)
        self.is_mid_epoch = self._saved["epoch_start"] is not None

    def before_training(self) -> None:
        """Do what precedes ``on_train_start``."""
        trainer, saved, loaders = self._trainer, self._saved, self._progress.loaders
        with Patches() as patches:
            connector = trainer._checkpoint_connector
            patches.set(connector, "_loaded_checkpoint", self._restore.checkpoint)
            connector.restore_precision_plugin_state()
        counters.write(trainer, self._counters)
        pruning.restore_initial_weights(trainer, saved["initial_weights"])
        if self._restore.is_own_run:
            self._progress.best_scores = saved["best_scores"]
        self._progress.logged.load_latest(saved["logged"])
        self._stay_stopped()
        if self._is_finished():
            self._finish()
            return
        if saved["lacks_gradients"]:
            self._warn(
                "Step %d was saved in the middle of gradient accumulation, so the next "
                "update lacks those batches.",
                self._source.step,
            )
        rng.restore(self._rng, self._device)
        loaders.rebuild(saved["data"], self._restore.datamodule_state)
        self._rng = rng.capture(self._device)
        loaders.resume_validation(saved["data"], is_same_world=self._is_same_world)

    def start_epoch(self, original: Callable[[], None], patches: Patches) -> None:
        """Stand in for the first ``on_advance_start``."""
        trainer, progress, saved = self._trainer, self._progress, self._saved
        if self.is_mid_epoch:
            self._repeat_epoch_start(original)
            progress.epoch_start = saved["epoch_start"]
        progress.logged.load_state_dict(saved["logged"], patches)
        if self.is_mid_epoch:
            patches.wrap(trainer.fit_loop.epoch_loop, "reset", self._keep_counters)
        progress.loaders.take_positions(
            saved["data"], is_same_world=self._is_same_world
        )
        rng.restore(self._rng, self._device)
        if not self.is_mid_epoch:
            progress.epoch_start = counters.moment(trainer)
            original()

    def open_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Stand in for the first ``on_run_start`` of the epoch loop."""
        loaders = self._progress.loaders
        if not self.is_mid_epoch:
            loaders.open_epoch(original, fetcher)
            return
        with rng.unchanged(self._device):  # It may read ahead, as the saved run had.
            loaders.open_epoch(original, fetcher)
        loaders.continue_epoch(self._saved["data"])
        self.is_mid_epoch = False

    def _keep_counters(self, original: Callable[[], None]) -> None:
        if not self.is_mid_epoch:
            original()

    def _repeat_epoch_start(self, original: Callable[[], None]) -> None:
        """Run ``on_train_epoch_start`` again for what it sets that nobody saves.

        What it changes of the saved state has been changed once already, and is put
        back.
        """
        job, trainer = self._job, self._trainer
        harmless = callbacks_of(trainer, "ProgressBar")
        owners = [c for c in (job.module, *trainer.callbacks) if c not in harmless]
        is_watched = any(overrides(each, "on_train_epoch_start") for each in owners)
        names = [name for name in job.objects if name != VALUES]
        before = self._digests() if is_watched else None
        flags = self._progress.flags.state_dict()
        with counters.back_at(trainer, self._saved["epoch_start"]):
            original()
        self._progress.flags.load_state_dict(flags)
        if before is None:
            return
        after, any_rank = self._digests(), trainer.strategy.reduce_boolean_decision
        if any_rank(before[0] != after[0], all=False):
            hooks.give(job, self._saved["checkpoint"], self._source, lambda _: None)
            after = self._digests()
        if any_rank(before[1] != after[1], all=False):
            self._restore.load_again([name for name in names if name in job.objects])

    def _digests(self) -> tuple[str, str]:
        """Of what the hooks and callbacks save, and of the models and optimizers."""
        job = self._job
        values = hooks.collect(job)
        objects = [values.pop(key, None) for key in hooks.OUTLINES]
        for key in _COUNTERS:
            values.pop(key, None)
        for timer in callbacks_of(self._trainer, "Timer"):
            values.get("callbacks", {}).pop(timer.state_key, None)
        job.find_objects()
        return digest_of(values), digest_of([objects, job.handle.live_tensors()])

    def _stay_stopped(self) -> None:
        stoppers = callbacks_of(self._trainer, "EarlyStopping")
        self._trainer.should_stop |= self._saved["waits_to_stop"] or any(
            each.state_key in self._saved["stopped_by"] for each in stoppers
        )

    def _is_finished(self) -> bool:
        trainer, loop = self._trainer, self._trainer.fit_loop
        limits = (
            (loop.max_steps, trainer.global_step),
            (loop.max_epochs, trainer.current_epoch),
        )
        return any(0 <= limit <= now for limit, now in limits) or bool(
            trainer.should_stop and loop._can_stop_early
        )

    def _finish(self) -> None:
        """Lightning runs no hook now. These give the model its final weights."""
        trainer = self._trainer
        self._warn(
            "The run had ended at step %d, so fit trains no further. To go on, raise "
            "the Trainer's limit or remove what stopped it. For another job, give "
            "AsyncCheckpoint a new path.",
            self._source.step,
        )
        swa = callbacks_of(trainer, "StochasticWeightAveraging")
        for callback in (
            *callbacks_of(trainer, "WeightAveraging"),
            *callbacks_of(trainer, "ModelPruning"),
            *(each for each in swa if not each._model_contains_batch_norm),
        ):
            callback.on_train_end(trainer, trainer.lightning_module)

    def _warn(self, message: str, *args: object) -> None:
        if self._trainer.is_global_zero:
            logger.warning(message, *args)
