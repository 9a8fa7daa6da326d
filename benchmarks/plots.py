"""The results as bar charts."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks.contenders import FLOORS, OURS
from benchmarks.report import describe, number
from benchmarks.results import Row, rows_of
from benchmarks.spec import BUCKET_BYTES_PER_SECOND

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
_FAILURES = {
    "failures": "Steps that compute on the same cores",
    "failures-idle": "Steps that wait, as for a GPU",
}
# The parts of the time lost, each with its opacity.
_PARTS = (
    ("loading", "Loading", 1),
    ("redone", "Steps redone", 0.6),
    ("saving", "Saving", 0.3),
)
_OURS, _FLOOR, _PEER, _INK = "#1f6feb", "#d0d7de", "#8c959f", "#24292f"


def draw(results: dict[str, Any], folder: Path) -> None:
    _draw_failures(results, folder)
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


def _draw_failures(results: dict[str, Any], folder: Path) -> None:
    panels = {
        title: rows
        for suite, title in _FAILURES.items()
        if (rows := [row for row in rows_of(results, suite) if not row.error])
    }
    if not panels:
        return
    every = [row for rows in panels.values() for row in rows]
    height = 0.9 + 0.4 * len(panels) + 0.32 * len(every)
    figure = Figure((10, height), dpi=130, layout="constrained")
    heights = [len(rows) for rows in panels.values()]
    axes = figure.subplots(len(panels), height_ratios=heights, squeeze=False)[:, 0]
    for ax, (title, rows) in zip(axes, panels.items(), strict=True):
        _stacks(ax, rows, max(row["wasted"] for row in every))
        _frame(ax, rows, f"{title}: seconds lost for each failure")
        ax.invert_yaxis()
    keys = [Patch(color=_PEER, alpha=a, linewidth=0, label=t) for _, t, a in _PARTS]
    axes[-1].legend(handles=keys, loc="lower right", frameon=False, fontsize=9)
    spec = every[0].spec
    figure.supxlabel(
        f"{describe(every)}, a bucket of {BUCKET_BYTES_PER_SECOND / 1e6:.0f} MB/s. The "
        f"same {spec.kills} kills, {spec.seconds:g} s apart on average. Without the "
        "start-up of processes. Shorter is better.",
        size=9,
        color="#57606a",
    )
    figure.savefig(folder / "failures.png", facecolor="white")


def _stacks(ax: Axes, rows: list[Row], longest: float) -> None:
    for at, row in enumerate(rows):
        ours, left = row.name in OURS, 0.0
        for figure, _, opacity in _PARTS:
            # Noise can make the last part negative. The bar still ends at the sum.
            width = max(min(row[figure], row["wasted"] - left), 0)
            color = _OURS if ours else _PEER
            ax.barh(at, width, 0.68, left=left, color=color, alpha=opacity)
            left += width
        text, weight = number(row["wasted"]), "bold" if ours else "normal"
        if ours and "wasted_to_best" in row:
            text += f"  ({row['wasted_to_best']:.2f}x the bucket's best)"
        x = left + longest * 0.01
        ax.text(x, at, text, va="center", size=9, color=_INK, weight=weight)
    ax.set_xlim(0, longest * 1.3)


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
    ax.set_xlim(0, widest * 1.17)
    _frame(ax, rows, title)


def _frame(ax: Axes, rows: list[Row], title: str) -> None:
    ax.set_title(title, loc="left", size=11, weight="bold", color=_INK)
    ax.set_yticks(range(len(rows)), [row.label for row in rows], color=_INK)
    ax.set_xticks([])
    ax.tick_params(length=0)
    ax.spines[["top", "right", "bottom"]].set_visible(False)
    ax.spines["left"].set_color(_PEER)
