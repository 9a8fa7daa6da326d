"""Tokens per second of real training, with and without saves."""

from __future__ import annotations

import time
from collections import defaultdict
from itertools import count

from torch.utils.data import DataLoader

from benchmarks import contenders
from benchmarks.contenders.base import Contender
from benchmarks.job import Job, build
from benchmarks.spec import Samples, Spec
from benchmarks.text import Stream
from benchmarks.trials.saving import check_restores, clear

_SAVES_IN_BLOCK = 2


def train(spec: Spec) -> Samples:
    """Short blocks, each with as many steps without saves as with them.

    The steps without lie half before and half after the others, so a steady drift of
    the machine's speed cancels out.
    """
    job, samples = build(spec), defaultdict(list)
    job.step()
    samples["bytes"].append(job.state_bytes())
    contender = contenders.find(spec.contender)(job)
    loop = _Loop(job, contender)
    loop.with_saves(1)  # The first saves cost more than those of a run's steady state.
    loop.samples = samples
    end = time.perf_counter() + spec.seconds
    while True:
        for interval in spec.intervals:
            loop.prepare()
            before = loop.without_saves(interval)
            samples[f"with_{interval}"].append(loop.with_saves(interval))
            samples[f"without_{interval}"].append(before + loop.without_saves(interval))
        if job.on_any_rank(time.perf_counter() > end)[0]:
            break
    check_restores(job, contender, next(loop.saves))
    return samples


class _Loop:
    def __init__(self, job: Job, contender: Contender) -> None:
        self._job, self._contender = job, contender
        loader = DataLoader(Stream(job), job.spec.batch[0])
        self._batches = iter(contender.batches(loader))
        self.saves = count()
        self.samples: Samples = defaultdict(list)

    def prepare(self) -> None:
        """Delete the last block's saves. The step after that is slow, and not timed."""
        clear(self._job)
        self._job.step(next(self._batches))
        self._job.meet()

    def without_saves(self, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            self._step(saving=False)
        return self._seconds_since(start)

    def with_saves(self, interval: int) -> float:
        start = time.perf_counter()
        for _ in range(_SAVES_IN_BLOCK):
            called = time.perf_counter()
            self._contender.save(next(self.saves))
            self._job.settle()
            self.samples["stall"].append(time.perf_counter() - called)
            for _ in range(interval):
                self._step(saving=True)
        self._contender.wait()  # as the next save would
        return self._seconds_since(start)

    def _step(self, *, saving: bool) -> None:
        # Rank 0's view of the upload decides, so that all ranks keep the same steps.
        uploading, start = self._contender.in_flight, time.perf_counter()
        self._job.step(next(self._batches))
        self._job.settle()
        if self._job.accelerator.is_main_process and (uploading or not saving):
            figure = "step_in_flight" if uploading else "step"
            self.samples[figure].append(time.perf_counter() - start)

    def _seconds_since(self, start: float) -> float:
        self._job.meet()
        return time.perf_counter() - start
