"""Where a ``fit`` is, as each save records it."""

from __future__ import annotations

from typing import Any

from asyncckpt.integrations.interface import rng
from asyncckpt.integrations.lightning import hooks, pruning
from asyncckpt.integrations.lightning.flags import Flags
from asyncckpt.integrations.lightning.job import TrainerJob
from asyncckpt.integrations.lightning.loaders import Loaders
from asyncckpt.integrations.lightning.logged import Logged
from asyncckpt.integrations.lightning.packages import callbacks_of


class Progress:
    flags: Flags  # from when the model is set up

    def __init__(self, job: TrainerJob) -> None:
        self.job = job
        self.loaders = Loaders(job)
        self.logged = Logged(job.trainer)
        #: The moment before ``on_train_epoch_start``. None between two epochs.
        self.epoch_start: dict[str, Any] | None = None
        #: The best checkpoints' scores so far, by metric and mode. Lower is better.
        self.best_scores: dict[str, list[float]] = {}

    def end_epoch(self) -> None:
        self.epoch_start = None
        self.loaders.end_epoch()
        self.logged.end_epoch()

    def state_dict(self, *, lacks_gradients: bool) -> dict[str, Any]:
        trainer = self.job.trainer
        # A hook may draw random numbers, and a save must not change the run.
        with rng.unchanged(trainer.strategy.root_device):
            checkpoint = hooks.collect(self.job)
            data = self.loaders.state_dict(is_mid_epoch=self.epoch_start is not None)
        return {
            "checkpoint": checkpoint,
            "epoch_start": self.epoch_start,
            "data": data,
            "logged": self.logged.state_dict(),
            "flags": self.flags.state_dict(),
            "initial_weights": pruning.initial_weights(trainer),
            "best_scores": self.best_scores,
            "lacks_gradients": lacks_gradients,
            "waits_to_stop": trainer.should_stop
            and not trainer.fit_loop._can_stop_early,
            "stopped_by": [
                each.state_key
                for each in callbacks_of(trainer, "EarlyStopping")
                if trainer.should_stop and each.stopping_reason.value
            ],
        }
