"""The public class. The work of each ``fit`` or ``test`` is another object's."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from asyncckpt import AsyncCheckpointer, Best, Checkpoint, LocalTier, UsageError
from asyncckpt.integrations.interface import format_truncated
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
        every: Counts ``global_step``, or is a time or a share such as ``"2%"``.
            Without it, each epoch's end is saved.
        keep_best: Keep the best by a logged metric, as in ``Best("val_loss")``.
        preemption_signals: By default those that Lightning catches.

    The other options are those of ``AsyncCheckpointer``.
    """

    # LightningCLI reads the options from this signature.
    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        storage_options: dict[str, Any] | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        every: int | timedelta | str | None = None,
        preemption_signals: Sequence[int | str] | None = None,
        overlap: bool = False,
        host_memory: int | str | None = None,
        timeout: float = 300.0,
        arrival_timeout: float | None = None,
        max_outage: timedelta | float | None = None,
        local: LocalTier | None = None,
        on_commit: Callable[[Checkpoint], Any] | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise UsageError(
                f"AsyncCheckpoint has no option {format_truncated(unknown)}. For "
                'monitor and save_top_k, give keep_best=Best("loss", count=3). For '
                "ModelCheckpoint's intervals, give every."
            )
        options = {
            "storage_options": storage_options,
            "keep_last": keep_last,
            "keep_every": keep_every,
            "keep_best": keep_best,
            "every": every,
            "overlap": overlap,
            "host_memory": host_memory,
            "timeout": timeout,
            "arrival_timeout": arrival_timeout,
            "max_outage": max_outage,
            "local": local,
            "on_commit": on_commit,
        }
        self._settings = Settings.parse(path, options, preemption_signals)
        self._job: TrainerJob | None = None
        self._patches = Patches()

    @property
    def checkpointer(self) -> AsyncCheckpointer:
        """For its ``path``, ``metrics`` and ``preempted``."""
        return self._job.handle if self._job else self._settings.handle()

    @property
    def best_model_path(self) -> str:
        """The best checkpoint if the run has a rule, else the newest, or ""."""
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
