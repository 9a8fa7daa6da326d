"""Takes over the signals that Lightning catches, to save before the job exits."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from asyncckpt.integrations.lightning.job import TrainerJob
from asyncckpt.integrations.lightning.packages import Patches, classes, package_of


class Preemption:
    def __init__(self, job: TrainerJob) -> None:
        self._job, self._connector = job, job.trainer._signal_connector
        self._requeue_signal: int | None = None  # once it has come

    def listen(self, register: Callable[[], None], patches: Patches) -> None:
        """Stand in for Lightning's ``register_signal_handlers``.

        Its handler of SIGTERM runs a collective wherever the signal lands, and ends the
        job at the next batch. So that must not run beside ours.
        """
        job, signals = self._job, self._job.settings.signals
        requeue = self._slurms_signal()
        if signals is None:
            on_main = threading.current_thread() is threading.main_thread()
            signals = tuple(filter(None, (signal.SIGTERM, requeue))) if on_main else ()
        if requeue in signals:
            patches.callback(signal.signal, requeue, signal.signal(requeue, self._note))
        job.listen(signals)
        ours = {number: signal.getsignal(number) for number in signals}
        register()
        for number, handler in ours.items():
            signal.signal(number, handler)
            self._connector._original_handlers.pop(number, None)

    def exit(self) -> NoReturn:
        """Leave ``fit`` as Lightning does after a signal. The save is committed."""
        trainer = self._job.trainer
        trainer.strategy.barrier()  # Slurm ends all ranks once the job is requeued.
        if self._requeue_signal:
            with Patches() as patches:
                patches.set(trainer, "save_checkpoint", lambda *_: None)
                self._connector._slurm_sigusr_handler_fn(self._requeue_signal, None)
        error = package_of(trainer).utilities.exceptions.SIGTERMException
        spawners = classes("strategies.launchers", "_MultiProcessingLauncher")
        # That launcher would wait forever for the results of ranks that exit with 0.
        is_spawned = isinstance(trainer.strategy.launcher, spawners)
        raise error(128 + signal.SIGTERM) if is_spawned else error()

    def _slurms_signal(self) -> Any:
        """Return the signal on which Lightning would requeue the job, if any."""
        environment = self._job.trainer._accelerator_connector.cluster_environment
        number = getattr(environment, "requeue_signal", None)
        if not (number and getattr(environment, "auto_requeue", False)):
            return None
        return None if self._connector._has_already_handler(number) else number

    def _note(self, number: int, frame: FrameType | None) -> None:
        self._requeue_signal = number
