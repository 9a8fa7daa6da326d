"""A suite's records, pooled by contender."""

from __future__ import annotations

from dataclasses import dataclass, field
from statistics import median
from typing import Any

from benchmarks.contenders import label
from benchmarks.spec import Samples, Spec


@dataclass
class Row:
    spec: Spec
    samples: Samples = field(default_factory=dict)
    error: str = ""

    @property
    def name(self) -> str:
        return self.spec.contender

    @property
    def label(self) -> str:
        return label(self.name)

    def __getitem__(self, figure: str) -> float:
        """The median. Raises ``KeyError`` if the figure was not measured."""
        return median(self.samples[figure])


def rows_of(results: dict[str, Any], suite: str) -> list[Row]:
    rows: dict[str, Row] = {}
    for record in results["suites"].get(suite, []):
        row = rows.setdefault(repr(record["spec"]), Row(Spec(url="", **record["spec"])))
        row.error = record.get("error", row.error)
        for figure, values in _with_ratios(record.get("samples", {}), row.spec).items():
            row.samples.setdefault(figure, []).extend(values)
    return list(rows.values())


def _with_ratios(samples: Samples, spec: Spec) -> Samples:
    """Training is compared with the stretches without saves in the same processes."""
    if "no_saves" not in samples:
        return samples
    tokens = spec.ranks * spec.batch[0] * spec.batch[1]
    alone = sum(samples["no_saves"]) / len(samples["no_saves"])
    derived = {"tokens": [tokens / alone], "stall": []}
    for n in spec.intervals:
        derived["stall"] += samples.get(f"stall_{n}", [])
        derived[f"kept_{n}"] = [alone / s for s in samples[f"every_{n}"]]
    step = median(samples["step"])
    if in_flight := samples.get("step_in_flight"):
        derived["slowdown"] = [seconds / step for seconds in in_flight]
    return samples | {name: values for name, values in derived.items() if values}
