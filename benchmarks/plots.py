"""The results as bar charts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.contenders import FLOORS, OURS
from benchmarks.report import describe, number
from benchmarks.results import Row, rows_of

Panel = tuple[str, str, float]  # its title, its figure, and what scales that

_DISK: list[Panel] = [
    ("Training stalls for (s)", "stall", 1),
    ("Durable after (s)", "durable", 1),
    ("Cold load (s)", "load", 1),
]
_S3: list[Panel] = [
    ("Upload beside a busy loop (s)", "durable", 1),
    ("Download beside it (s)", "busy_load", 1),
    ("Download alone (s)", "load", 1),
]
_PLOTS = {
    "state": ("Weights and AdamW state", _DISK),
    "fsdp2": ("FSDP2", _DISK),
    "zero3": ("ZeRO-3", _DISK),
    "pipeline": ("A mixture of experts in two stages", _DISK),
    "s3": ("S3", _S3),
    "s3-tls": ("S3 over TLS", _S3),
    "train-fsdp2": ("Throughput under FSDP2, in % of that without saves", []),
    "train-zero3": ("Throughput under ZeRO-3, in % of that without saves", []),
}
_OURS, _FLOOR, _PEER, _INK = "#1f6feb", "#d0d7de", "#8c959f", "#24292f"


def draw(results: dict[str, Any], folder: Path) -> None:
    for suite, (title, panels) in _PLOTS.items():
        rows = [row for row in rows_of(results, suite) if not row.error]
        if not rows:
            continue
        legend = (
            "Medians and ranges. Shorter is better."
            if panels
            else "95% confidence intervals. Longer is better."
        )
        panels = panels or [
            (f"A save every {n} steps", f"kept_{n}", 100)
            for n in rows[0].spec.intervals
        ]
        figure = Figure((10, 1.1 + 0.32 * len(rows)), dpi=130, layout="constrained")
        axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for ax, panel in zip(axes, panels, strict=True):
            _bars(ax, rows, *panel)
        axes[0].invert_yaxis()
        figure.supxlabel(
            f"{title}: {describe(rows)}. {legend}",
            size=9,
            color="#57606a",
        )
        figure.savefig(folder / f"{suite}.png", facecolor="white")


def _bars(ax: Axes, rows: list[Row], title: str, figure: str, scale: float) -> None:
    widest = 1.3 * max(row[figure] for row in rows) * scale
    for at, row in enumerate(rows):
        ours, value = row.name in OURS, row[figure] * scale
        color = _OURS if ours else _FLOOR if row.name in FLOORS else _PEER
        low, high = (bound * scale for bound in row.bounds(figure))
        low, high = max(low, 0), min(high, widest)
        ax.barh(at, value, 0.68, color=color)
        ax.plot((low, high), (at, at), color=_INK, linewidth=0.6)
        weight = "bold" if ours else "normal"
        x = high + widest * 0.02
        ax.text(x, at, number(value), va="center", size=9, color=_INK, weight=weight)
    ax.set_title(title, loc="left", size=11, weight="bold", color=_INK)
    ax.set_yticks(range(len(rows)), [row.label for row in rows], color=_INK)
    ax.set(xticks=[], xlim=(0, widest * 1.17))
    ax.tick_params(length=0)
    ax.spines[["top", "right", "bottom"]].set_visible(False)
    ax.spines["left"].set_color(_PEER)
