"""Kills a job on a fixed schedule, and starts it again each time."""

from __future__ import annotations

import math
import random
import time
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

from benchmarks import nodes
from benchmarks.launch import Launcher
from benchmarks.lost_time import Life, account
from benchmarks.spec import Samples, Spec

_NODE_LOST_EVERY = 3  # kills


class Kill(NamedTuple):
    after: float  # seconds from the start of the load
    node: int | None  # whose folder goes with it


def schedule(count: int, mean: float, ranks: int) -> list[Kill]:
    """Evenly spaced quantiles of the exponential distribution, in a fixed order."""
    lengths = [-math.log(1 - (n + 0.5) / count) for n in range(count)]
    random.Random(0).shuffle(lengths)
    kills = []
    for number, length in enumerate(lengths):
        turn, place = divmod(number, _NODE_LOST_EVERY)
        node = None if place else turn % ranks
        kills.append(Kill(length * mean / fmean(lengths), node))
    return kills


def run(spec: Spec, launcher: Launcher) -> Samples:
    begun = launcher.run(replace(spec, trial="failures.begin"))
    lives = []
    for kill in schedule(spec.kills, spec.seconds, spec.ranks):
        lives.append(_live(replace(spec, seconds=kill.after), launcher))
        if kill.node is not None:
            nodes.lose(spec, kill.node)
    lives.append(_live(replace(spec, seconds=0), launcher))
    return account(lives) | {"bytes": [sum(rank["bytes"][0] for rank in begun)]}


def _live(spec: Spec, launcher: Launcher) -> Life:
    """With no ``seconds``, it is killed as soon as it has resumed."""
    launched = time.monotonic()
    with launcher.start(spec) as ranks:
        ready = ranks.next_report()
        if spec.seconds:
            reports = list(ranks.reports_until(ready.at + spec.seconds))
        else:
            reports = [ranks.next_report()]
        killed = time.monotonic()
    return Life(launched, ready, reports[0] if reports else None, reports[1:], killed)
