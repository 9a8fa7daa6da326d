"""Where the time of a job went, given what each of its lives reported. Pure.

Times are by ``time.monotonic``, which all processes of a machine share.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from benchmarks.spec import Samples


class Ready(NamedTuple):
    """The job is about to load. The time until its kill runs from here."""

    at: float
    started: float  # when it had its model and had made a first, slow step
    usual: list[float]  # the seconds of some steps between those two times


class Resumed(NamedTuple):
    at: float
    step: int
    is_local: bool


class Step(NamedTuple):
    at: float  # its end, before its call of `maybe_save`
    step: int
    is_uploading: bool  # at its end, or from that call on
    landed: int  # the step of the newest local checkpoint, at its end


class Life(NamedTuple):
    launched: float
    ready: Ready
    resumed: Resumed | None  # None if it was killed in its load
    steps: list[Step]
    killed: float


def account(lives: Sequence[Life]) -> Samples:
    """One sample for each life but the last, which only shows what was kept.

    All time counts as lost, except the usual time of each step that was never redone.
    """
    samples: Samples = defaultdict(list)
    for number, life in enumerate(lives[:-1]):
        later = [each.resumed for each in lives[number + 1 :] if each.resumed]
        kept = [s for s in life.steps if s.step <= min(each.step for each in later)]
        loaded = life.resumed.at if life.resumed else life.killed
        kept_until = kept[-1].at if kept else loaded
        usual = fmean([*life.ready.usual, *_quiet_seconds(life.steps, len(kept))])
        parts = {
            "loading": loaded - life.ready.at,
            "saving": kept_until - loaded - len(kept) * usual,
            "redone": life.killed - kept_until,
        }
        wasted, start_up = sum(parts.values()), life.ready.started - life.launched
        figures = parts | {
            "wasted": wasted,
            "with_start_up": wasted + start_up,
            "lived": life.killed - life.ready.at,
            "start_up": start_up,
            "usual_step": usual,
            "steps_kept": len(kept),
            "local_resumes": later[0].is_local,
        }
        for figure, value in figures.items():
            samples[figure].append(round(value, 5))
    return dict(samples)


def _quiet_seconds(steps: list[Step], kept: int) -> Iterator[float]:
    """Of the steps with no save beside them or just before them.

    A local save shows only once it has ended, so only the kept steps can be judged.
    """
    busy = {step.step + n for step in steps if step.is_uploading for n in (0, 1, 2)}
    for before, step in pairwise(steps):
        if step.landed != before.landed:
            busy.update(range(step.landed + 1, step.step + 2))
    for before, step in pairwise(steps[:kept]):
        if step.step not in busy:
            yield step.at - before.at
