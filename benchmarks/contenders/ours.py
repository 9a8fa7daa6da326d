"""asyncckpt, through its public interface."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from asyncckpt import AsyncCheckpointer
from benchmarks.contenders.base import Contender, Finish
from benchmarks.contenders.dcp import AppState
from benchmarks.job import Job


class Ours(Contender):
    syncs = True
    overlap = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._checkpointer = AsyncCheckpointer(
            self.source(), self.url, overlap=self.overlap
        )

    def source(self) -> Any:
        return self.job.source

    def begin(self, step: int) -> Finish:
        return self._checkpointer.save(step).result

    def load(self, step: int) -> None:
        self._checkpointer.load(step)

    def batches(self, loader: Iterable[Tensor]) -> Iterable[Tensor]:
        return self._checkpointer.batches(loader)


class Overlap(Ours):
    overlap = True


class Wrapped(Ours):
    """As in a loop that was written for DCP: it sees only the ``Stateful`` wrapper."""

    strategies = ("plain", "fsdp2", "pipeline")

    def source(self) -> Any:
        return {"app": AppState(self.job)}
