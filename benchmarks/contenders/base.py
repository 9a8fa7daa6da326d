"""What every contender does."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from torch import Tensor

from benchmarks import meters
from benchmarks.job import Job
from benchmarks.spec import CannotRun, Samples

Finish = Callable[[], object]


class Contender:
    syncs = False  # whether it calls fsync on all that it writes
    saves = True  # A control does not.
    takes_urls = True
    host_memory: int | None = None  # the limit that it was given, on this rank
    strategies = ("plain", "fsdp2", "zero3", "pipeline")

    def __init__(self, job: Job) -> None:
        self.job, self.url = job, job.spec.url
        if job.spec.strategy not in self.strategies:
            raise CannotRun(f"does not save {job.spec.strategy} state")
        if not (self.takes_urls or meters.is_local(self.url)):
            raise CannotRun("writes only to a folder")
        self._waiter = ThreadPoolExecutor(1)
        self._durable: Future[float] | None = None

    def save(self, step: int) -> None:
        """Return when training may go on. One save is in flight at a time."""
        self.wait()
        self._durable = self._waiter.submit(self._finish, self.begin(step), step)

    def wait(self) -> float:
        """Block until the last save is durable, and return when it became so."""
        return self._durable.result() if self._durable else 0.0

    @property
    def in_flight(self) -> bool:
        return bool(self._durable and not self._durable.done())

    def begin(self, step: int) -> Finish:
        """Start a save. The result blocks until the contender says it has ended."""
        raise NotImplementedError

    def load(self, step: int) -> None:
        raise NotImplementedError

    def batches(self, loader: Iterable[Tensor]) -> Iterable[Tensor]:
        return loader

    def own_figures(self) -> Samples:
        """What only the contender can tell."""
        return {}

    def path(self, step: int) -> str:
        return f"{self.url}/{step}"

    def _finish(self, finish: Finish, step: int) -> float:
        finish()
        # A peer that skips fsync is given it for free of its stall, on this thread.
        if not self.syncs and meters.is_local(self.url):
            meters.sync_tree(self.path(step))
        return time.perf_counter()
