"""The data position of a job that has checkpointers on several paths.

Each path has positions of its own, so that a second phase or trial on the same loader
starts afresh. But a path that reads no data, such as a bucket that gets every tenth
save, must still record where the job is.
"""

from __future__ import annotations

from weakref import WeakKeyDictionary

from asyncckpt.log import logger
from asyncckpt.run.run import Run
from asyncckpt.state.data import Positions
from asyncckpt.state.sources import Source


class Reading:
    """Through which paths one job reads. Only the training thread may use it."""

    def __init__(self) -> None:
        self._readers: set[Run] = set()
        self._current: Run | None = None  # its positions say where the job is
        self._loaded: Run | None = None  # it loaded positions, and `batches` is to come

    def positions_to_save(self, run: Run) -> Positions:
        return (run if run in self._readers else self._current or run).positions

    def on_batches(self, run: Run) -> None:
        # Taking those positions would be a guess: this may be the job's next phase.
        if self._loaded and self._loaded is not run:
            logger.warning("%s", _not_used(self._loaded, run))
        self._readers.add(run)
        self._current, self._loaded = run, None

    def on_load(self, run: Run) -> list[str]:
        """After a load of everything, or one that found nothing. Returns notes."""
        has_loaded, current = run.positions.is_waiting, self._current
        if current and current.positions.is_in_loop and run not in self._readers:
            return [_not_used(run, current)] if has_loaded else []
        self._current = run
        if has_loaded:
            self._loaded = run
        return []

    def on_close(self, run: Run) -> None:
        if self._current is run and not run.positions.is_in_loop:
            self._current = None


_by_job: WeakKeyDictionary[object, Reading] = WeakKeyDictionary()


def reading_of(source: Source) -> Reading:
    job = source.identity
    return Reading() if job is None else _by_job.setdefault(job, Reading())


def _not_used(loaded: Run, reader: Run) -> str:
    return (
        f"The data position was loaded through the checkpointer of {loaded.location}, "
        f"so batches() on the checkpointer of {reader.location} does not use it. To go "
        "on from there, pass the checkpoint's path to that one's load."
    )
