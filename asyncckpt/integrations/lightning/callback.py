"""The public class. The work of each ``fit`` or ``test`` is another object's."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from asyncckpt import AsyncCheckpointer, UsageError
from asyncckpt.integrations.lightning.fit import FitCall
from asyncckpt.integrations.lightning.job import Settings, TrainerJob
from asyncckpt.integrations.lightning.packages import Patches, callbacks_of, classes
from asyncckpt.integrations.lightning.restore import Restore

if TYPE_CHECKING:
    _Checkpoint = object
else:
    # As a Checkpoint, it runs after other callbacks, and no ModelCheckpoint is added.
    _Checkpoint = type("_Checkpoint", classes("callbacks", "Checkpoint"), {})


class AsyncCheckpoint(_Checkpoint):
    """Saves a Lightning job in the background. With it, ``fit`` resumes by itself.

    Args:
        path: The run's folder or fsspec URL.
        **options: Those of ``AsyncCheckpointer``. ``every`` counts ``global_step``,
            and without it each epoch's end is saved. ``keep_best`` names a logged
            metric. ``preemption_signals`` are by default those that Lightning catches.
    """

    def __init__(self, path: str | os.PathLike[str], **options: Any) -> None:
        self._settings = Settings.parse(path, options)
        self._job: TrainerJob | None = None
        self._patches = Patches()

    @property
    def checkpointer(self) -> AsyncCheckpointer:
        """For its ``path``, ``metrics`` and ``preempted``."""
        return self._job.handle if self._job else self._settings.handle()

    @property
    def best_model_path(self) -> str:
        """The best checkpoint under ``keep_best``, else the newest, or "" if none."""
        return self._settings.best_path()

    @best_model_path.setter
    def best_model_path(self, path: str) -> None:
        """Ignore what a spawned rank reports, since the run itself is asked."""

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.close()
        if sum(isinstance(each, AsyncCheckpoint) for each in trainer.callbacks) > 1:
            raise UsageError(
                "A Trainer takes one AsyncCheckpoint. Combine the keep_ options in it, "
                "or copy checkpoints to a second place from on_commit."
            )
        if _is_tuning(trainer):
            return
        job = TrainerJob(trainer, self._settings)
        if stage == "fit" and not trainer.fast_dev_run:
            self._job = job
            FitCall(job, self).install(self._patches)
        else:
            Restore(job).install(self._patches)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: object) -> None:
        self._patches.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_job": None, "_patches": Patches()}


def _is_tuning(trainer: Any) -> bool:
    """Whether ``Tuner`` has called ``fit`` only for its search."""
    names = "BatchSizeFinder", "LearningRateFinder"
    return any(each._early_exit for n in names for each in callbacks_of(trainer, n))
