"""The results as Markdown tables and as JSON."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

from benchmarks import targets
from benchmarks.results import Row, rows_of
from benchmarks.spec import GIB

Column = tuple[str, str, float]  # its heading, its figure, and what scales that

_DISK: list[Column] = [
    ("Stall, ms", "stall", 1e3),
    ("First stall, ms", "first_stall", 1e3),
    ("Durable, s", "durable", 1),
    ("CPU, s", "cpu", 1),
    ("Extra memory, GiB", "memory", 1 / GIB),
    ("Cold load, s", "load", 1),
    ("Load in a new job, s", "restart", 1),
]
_S3: list[Column] = [
    ("Stall, ms", "stall", 1e3),
    ("Up beside the loop, s", "durable", 1),
    ("First up, s", "first_durable", 1),
    ("Down beside the loop, s", "busy_load", 1),
    ("Down alone, s", "load", 1),
    ("Extra memory, GiB", "memory", 1 / GIB),
]
_LOCAL: list[Column] = [
    ("Stall, ms", "stall", 1e3),
    ("Complete, s", "complete", 1),
    ("And the one before deleted, s", "durable", 1),
    ("CPU, s", "cpu", 1),
    ("Resume, s", "restart", 1),
    ("Resume with a node lost, s", "restart_lost", 1),
    ("Load into the running job, s", "load", 1),
]
_FAILURES: list[Column] = [
    ("Loading, s", "loading", 1),
    ("Saving, s", "saving", 1),
    ("Redone, s", "redone", 1),
    ("Lost for each kill, s", "wasted", 1),
    ("% of the time", "lost", 100),
    ("% of the bucket's best", "wasted_to_best", 100),
    ("Start-up, s", "start_up", 1),
    ("% of the bucket's best, with start-up", "with_start_up_to_best", 100),
    ("Resumes from the tier", "local_resumes", 1),
    ("Steps kept", "steps_kept", 1),
    ("Step, s", "usual_step", 1),
]
_COLUMNS: dict[str, list[Column]] = {
    "local": _LOCAL,
    "local-disk": _LOCAL,
    "failures": _FAILURES,
    "failures-idle": _FAILURES,
    "s3": _S3,
    "s3-tls": _S3,
    "tenfold": [("State, GiB", "bytes", 1 / GIB), *_DISK],
    "lora": [
        ("First save sends, MiB", "first_sent", 2**-20),
        ("Later saves send, MiB", "sent", 2**-20),
        ("First durable, s", "first_durable", 1),
        ("Later durable, s", "durable", 1),
    ],
    "budget": [
        ("Training time lost, %", "lost", 100),
        ("By its own metric, %", "own_share", 100),
        ("Saves", "saves", 1),
        ("In seconds", "trained", 1),
        ("Time with a save in flight, %", "beside", 100),
        ("Stall, ms", "stall", 1e3),
        ("Last save durable, s", "durable", 1),
    ],
    "resume": [
        ("Samples skipped", "skipped", 1),
        ("Of those, read", "skipped_read", 1),
        ("To the first batch, s", "first_batch", 1),
    ],
}


def markdown(results: dict[str, Any]) -> str:
    sections = [
        "Medians, with the least and the greatest sample in brackets. "
        "A figure with ± is a ratio of sums, with its 95% confidence interval."
    ]
    for suite in results["suites"]:
        rows = rows_of(results, suite)
        sections += [f"## {suite}", describe(rows), _suite(suite, rows)]
    verdicts = [
        (
            target.text,
            suite,
            f"{target.limit:g}{target.unit}",
            "not measured" if value is None else f"{number(value)}{target.unit}",
            "" if value is None else "met" if value <= target.limit else "**missed**",
        )
        for target, suite, value in targets.measured(results)
    ]
    if verdicts:
        heads = ("Target", "Suite", "At most", "Measured", "")
        sections += ["## Targets", _table(heads, verdicts)]
    return "\n\n".join(filter(None, sections)) + "\n"


def as_json(results: dict[str, Any]) -> str:
    """One line for each trial."""
    machine = json.dumps(results["machine"])
    suites = ",\n".join(
        f' "{name}": [\n  ' + ",\n  ".join(map(json.dumps, records)) + "\n ]"
        for name, records in results["suites"].items()
    )
    return f'{{"machine": {machine},\n"suites": {{\n{suites}\n}}}}\n'


def describe(rows: list[Row]) -> str:
    for row in rows:
        if "bytes" in row.samples:
            spec = row.spec
            ranks = f"{spec.ranks} ranks" if spec.ranks > 1 else "one process"
            return f"{number(row['bytes'] / GIB)} GiB, {ranks}, {spec.device.upper()}"
    return ""


def number(value: float) -> str:
    """Two or three digits that count, and never an exponent."""
    if abs(value) >= 10 or value == 0:
        return f"{value:,.0f}"
    return f"{value:.2f}" if abs(value) >= 0.1 else f"{value:.3f}"


def _suite(suite: str, rows: list[Row]) -> str:
    columns = _COLUMNS.get(suite, _DISK)
    if intervals := rows[0].spec.intervals:
        columns = [("Tokens/s, no saves", "tokens", 1)]
        columns += [(f"Every {n}, % of that", f"kept_{n}", 100) for n in intervals]
        columns.append(("Saves", "saves", 1))
        columns.append(("Stall, ms", "stall", 1e3))
        columns.append(("Step during the upload, x", "slowdown", 1))
    ran = [row for row in rows if not row.error]
    columns = [c for c in columns if any(c[1] in row for row in ran)]
    cells = [
        (row.label, *(_cell(row, figure, scale) for _, figure, scale in columns))
        for row in ran
    ]
    table = _table(("", *(head for head, _, _ in columns)), cells) if ran else ""
    reasons = [f"- {row.label} did not run: {row.error}" for row in rows if row.error]
    return "\n\n".join(filter(None, (table, "\n".join(reasons))))


def _cell(row: Row, figure: str, scale: float) -> str:
    if figure not in row:
        return ""
    if figure in row.estimates:
        value, margin = (part * scale for part in row.estimates[figure])
        if math.isinf(margin):
            return f"{value:.1f}, from too few samples"
        if margin:
            return f"{value:.1f} ± {margin:.1f}"
        return f"{value:,.0f}" if value == round(value) else number(value)
    low, high = (number(bound * scale) for bound in row.bounds(figure))
    return number(row[figure] * scale) + (f" ({low}-{high})" if low != high else "")


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(heads, *rows, strict=True)]
    lines = [heads, ["-" * width for width in widths], *rows]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines
    )
