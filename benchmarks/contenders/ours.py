"""asyncckpt, through its public interface."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from asyncckpt import AsyncCheckpointer
from benchmarks.contenders.base import Contender, Finish
from benchmarks.contenders.dcp import AppState
from benchmarks.job import Job, local
from benchmarks.spec import window_for


class Ours(Contender):
    syncs = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._checkpointer = AsyncCheckpointer(
            self.source(), self.location(), **self.options()
        )

    def location(self) -> str:
        return self.url

    def options(self) -> dict[str, Any]:
        return {}

    def source(self) -> Any:
        return self.job.source

    def begin(self, step: int) -> Finish:
        return self._checkpointer.save(step).result

    def load(self, step: int) -> None:
        self._checkpointer.load(step)

    def batches(self, loader: Iterable[Tensor]) -> Iterable[Tensor]:
        return self._checkpointer.batches(loader)


class Overlap(Ours):
    def options(self) -> dict[str, Any]:
        return {"overlap": True}


class Window(Ours):
    def __init__(self, job: Job) -> None:
        # A new job has no moments yet, and AdamW will have two for each weight.
        share = 3 * sum(local(master).nbytes for master in job.masters())
        self.host_memory = window_for(share)
        super().__init__(job)

    def options(self) -> dict[str, Any]:
        return {"host_memory": self.host_memory}


class Wrapped(Ours):
    """As in a loop that was written for DCP: it sees only the ``Stateful`` wrapper."""

    strategies = ("plain", "fsdp2", "pipeline")

    def source(self) -> Any:
        return {"app": AppState(self.job)}
