"""asyncckpt, through its public interface."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from asyncckpt import AsyncCheckpointer
from benchmarks.contenders.base import Contender, Finish
from benchmarks.job import Job


class Ours(Contender):
    syncs = True
    overlap = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._checkpointer = AsyncCheckpointer(
            job.accelerator, self.url, overlap=self.overlap
        )

    def begin(self, step: int) -> Finish:
        return self._checkpointer.save(step).result

    def load(self, step: int) -> None:
        self._checkpointer.load(step)

    def batches(self, loader: Iterable[Tensor]) -> Iterable[Tensor]:
        return self._checkpointer.batches(loader)


class Overlap(Ours):
    overlap = True
