"""The share of training time that a schedule of saves costs, timed from outside.

A machine's speed drifts by more than that share within seconds. So the steps beside
each save are compared with as many just before them and as many just after.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple
from unittest import mock

from torch.utils.data import DataLoader

from benchmarks import contenders
from benchmarks.contenders.scheduled import Scheduled
from benchmarks.job import Job, build
from benchmarks.spec import Samples, Spec
from benchmarks.text import Stream
from benchmarks.trials.saving import check_restores

_WARM_UP_STEPS = 5


class Clock:
    """Stands in for ``time.monotonic``, and can be stopped.

    A slow store leaves no steps without a save, so the trial adds some. If the library
    saw that time pass, it would take it as earned, and save more often than in a job.
    """

    def __init__(self) -> None:
        self._real = time.monotonic
        self._hidden = 0.0
        self._stopped_at: float | None = None

    def __call__(self) -> float:
        return self._stopped_at or self._real() - self._hidden

    @contextmanager
    def stopped(self) -> Iterator[None]:
        now = self._stopped_at = self()
        yield
        self._hidden = self._real() - now
        self._stopped_at = None


class Step(NamedTuple):
    seconds: float
    in_call: float  # the part of that in `maybe_save`
    began_save: bool  # on any rank, as are the next two
    in_flight: bool  # at its end
    is_late: bool


def train(spec: Spec) -> Samples:
    job, clock = build(spec), Clock()
    with mock.patch.object(time, "monotonic", clock):
        return _Loop(job, clock).run()


class _Loop:
    def __init__(self, job: Job, clock: Clock) -> None:
        self._job, self._clock = job, clock
        self._batches = iter(DataLoader(Stream(job), job.spec.batch[0]))
        for _ in range(_WARM_UP_STEPS):
            job.step(next(self._batches))
        self._contender = contenders.find(job.spec.contender)(job)
        self._end = time.perf_counter() + job.spec.seconds
        self._steps = 0  # those that the contender has seen
        self._usual: list[float] = []  # the seconds of each step with no save beside it

    def run(self) -> Samples:
        job, contender = self._job, self._contender
        assert isinstance(contender, Scheduled)
        samples: Samples = defaultdict(list)
        is_late = False
        while not is_late:
            steps, lost, beside = self._until_durable()
            samples["lost"].append(lost)
            samples["trained"].append(sum(step.seconds for step in steps))
            samples["beside"].append(beside)
            samples["stall"] += (step.in_call for step in steps if step.began_save)
            is_late = steps[-1].is_late
        samples |= contender.own_figures()
        samples["saves"].append(len(samples["stall"]))
        check_restores(job, contender, self._steps + 1)
        if not job.accelerator.is_main_process:  # Every step ends in a collective.
            samples.clear()
        samples["bytes"].append(job.state_bytes())
        return {figure: values for figure, values in samples.items() if values}

    def _until_durable(self) -> tuple[list[Step], float, float]:
        """Train through one save: the steps, the seconds lost and those in flight."""
        steps, lost = [self._step()], 0.0
        while not steps[-1].began_save:
            lost += steps[-1].in_call
            self._usual.append(steps[-1].seconds - steps[-1].in_call)
            if steps[-1].is_late:
                return steps, lost, 0.0
            steps.append(self._step())
        beside = steps[-1:]
        while beside[-1].in_flight:
            beside.append(self._step())
        seconds = sum(step.seconds for step in beside)
        with self._clock.stopped():
            # What a save leaves behind, such as cold caches, may slow one more step.
            extra, *after = (
                self._step(unseen=True).seconds for _ in range(len(beside) + 2)
            )
        usual = fmean([fmean(self._usual[-len(after) :] or after), fmean(after)])
        self._usual = after
        return steps + beside[1:], lost + seconds + extra - len(after) * usual, seconds

    def _step(self, *, unseen: bool = False) -> Step:
        contender, start = self._contender, time.perf_counter()
        self._steps += not unseen
        began_save = not unseen and contender.maybe_save(self._steps)
        in_call = time.perf_counter() - start
        self._job.step(next(self._batches))
        if not unseen:
            contender.end_step(self._steps)
        is_late = time.perf_counter() > self._end
        flags = self._job.on_any_rank(began_save, contender.is_saving, is_late)
        return Step(time.perf_counter() - start, in_call, *flags)
