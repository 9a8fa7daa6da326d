"""A suite's records, pooled by contender."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from benchmarks.confidence import Estimate, ratio
from benchmarks.contenders import CONTENDERS, label
from benchmarks.spec import Samples, Spec

# Means, since what a job loses is their sum.
_FOR_EACH_KILL = ("loading", "saving", "redone", "wasted", "start_up", "with_start_up")


@dataclass
class Row:
    spec: Spec
    samples: Samples = field(default_factory=dict)
    error: str = ""
    estimates: dict[str, Estimate] = field(default_factory=dict)  # from all samples

    @property
    def name(self) -> str:
        return self.spec.contender

    @property
    def label(self) -> str:
        spec = self.spec
        if not spec.kills:
            return label(self.name)
        every = spec.local_every if self.name == "local" else spec.every
        text = f'"{every}"' if isinstance(every, str) else f"{every:g} s"
        return f"{label(self.name)}, every {text}"

    def __getitem__(self, figure: str) -> float:
        """The estimate or the median. Raises ``KeyError`` if it was not measured."""
        if figure in self.estimates:
            return self.estimates[figure].value
        return median(self.samples[figure])

    def __contains__(self, figure: str) -> bool:
        return figure in self.estimates or figure in self.samples

    def bounds(self, figure: str) -> tuple[float, float]:
        """The confidence interval, or else the least and the greatest sample."""
        if figure in self.estimates:
            value, margin = self.estimates[figure]
            return value - margin, value + margin
        return min(self.samples[figure]), max(self.samples[figure])


def rows_of(results: dict[str, Any], suite: str) -> list[Row]:
    rows: dict[str, Row] = {}
    for record in results["suites"].get(suite, []):
        key = json.dumps(record["spec"])  # Tuples of appended rounds have become lists.
        row = rows.setdefault(key, Row(Spec(url="", **record["spec"])))
        row.error = record.get("error", row.error)
        for figure, values in _with_slowdown(record.get("samples", {})).items():
            row.samples.setdefault(figure, []).extend(values)
    for row in rows.values():
        row.estimates = _estimates(row)
    _compare_with_bucket([row for row in rows.values() if "wasted" in row])
    return sorted(rows.values(), key=_place)


def _compare_with_bucket(rows: list[Row]) -> None:
    """With the bucket alone at its best interval, life by life."""
    alone = [row for row in rows if row.name == "bucket"]
    if not (best := min(alone, key=lambda row: row["wasted"], default=None)):
        return
    for row in rows:
        for figure in "wasted", "with_start_up":
            ours, theirs = row.samples[figure], best.samples[figure]
            if len(ours) == len(theirs):
                row.estimates[f"{figure}_to_best"] = ratio(ours, theirs)


def _place(row: Row) -> tuple[float, int, float]:
    """Tables keep one order, whichever contenders were appended later."""
    names = [*CONTENDERS, row.name]
    return row.spec.size or 0, names.index(row.name), row.spec.every


def _with_slowdown(samples: Samples) -> Samples:
    """Steps are compared with those without saves in the same processes."""
    if not (in_flight := samples.get("step_in_flight")):
        return samples
    step = median(samples["step"])
    return samples | {"slowdown": [seconds / step for seconds in in_flight]}


def _estimates(row: Row) -> dict[str, Estimate]:
    samples, spec, found = row.samples, row.spec, {}
    if trained := samples.get("trained"):
        found["lost"] = ratio(samples["lost"], trained)
        found["beside"] = Estimate(sum(samples["beside"]) / sum(trained), 0)
        found["trained"] = Estimate(sum(trained), 0)
        found["saves"] = Estimate(sum(samples["saves"]), 0)
    if lived := samples.get("lived"):
        found["lost"] = ratio(samples["wasted"], lived)
        for figure in _FOR_EACH_KILL:
            found[figure] = Estimate(fmean(samples[figure]), 0)
        for figure in "local_resumes", "steps_kept":
            found[figure] = Estimate(sum(samples[figure]), 0)
    if "step" in samples:
        tokens = spec.ranks * spec.batch[0] * spec.batch[1]
        found["tokens"] = Estimate(tokens / fmean(samples["step"]), 0)
        for n in spec.intervals:
            found[f"kept_{n}"] = ratio(samples[f"without_{n}"], samples[f"with_{n}"])
        found["saves"] = Estimate(len(samples["stall"]), 0)
    return found
