"""Prints each result as it comes, and keeps the report's file up to date."""

from __future__ import annotations

import importlib.metadata
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.gpu.sizes import Size

Figures = dict[str, float]
_COLUMNS = {
    "lost": "Lost for each save",
    "stall": "In its first two steps",
    "first lost": "For the first save",
    "warm-up lost": "Before that",
    "durable": "Durable after",
    "load": "Load",
    "step": "A step",
}


@dataclass
class Result:
    section: str
    name: str
    state: str  # passed, FAILED or NOT RUN
    text: str = ""
    details: str = ""


class Report:
    def __init__(self, path: Path, size: Size) -> None:
        self._path, self._size = path, size
        self._machine = _machine(size)
        self._start, self._lock = time.monotonic(), threading.Lock()
        self.results: list[Result] = []
        self.figures: dict[str, Figures] = {}
        print(self._machine, flush=True)

    def add(self, result: Result) -> None:
        with self._lock:
            self.results.append(result)
            line = f"{result.state} {result.name}" + f": {result.text}" * bool(
                result.text
            )
            print(f"[{time.monotonic() - self._start:3.0f} s] {line}", flush=True)
            self._path.write_text(self._text())

    def targets(self) -> list[str]:
        """A line for each target whose contenders have run."""
        bare, saved = map(self.figures.get, ("bare pinned copy", "torch.save"))
        ours, overlap, window = (
            self.figures.get(f"asyncckpt{how}") for how in ("", ", overlap", ", window")
        )
        rows = []
        if bare and ours and bare["lost"] > 0:
            rows += [
                (
                    "Lost time over a bare pinned copy's",
                    ours["lost"] / bare["lost"],
                    1.15,
                ),
                ("A load over a bare read and copy", ours["load"] / bare["load"], 1.3),
            ]
        if bare and overlap and overlap["step"] > bare["lost"]:
            share = overlap["lost"] / overlap["step"]
            rows.append(("Lost time with overlap over a step", share, 0.05))
        if bare and window and bare["durable"] > 0:
            share = window["lost"] / bare["durable"]
            rows.append(("Lost time with a window over a bare write", share, 1.15))
        if saved and window and saved["lost"] > 0:
            share = window["lost"] / saved["lost"]
            rows.append(("Lost time with a window over torch.save's", share, 1))
        return [
            f"{name}: {value:.2f}, at most {most}: {self._verdict(value, most)}"
            for name, value, most in rows
        ]

    def _verdict(self, value: float, most: float) -> str:
        if self._size.device != "cuda":
            return "not judged on a CPU"
        return "met" if value <= most else "MISSED"

    def _text(self) -> str:
        lines = ["# GPU report", "", self._machine]
        for section in dict.fromkeys(result.section for result in self.results):
            lines += ["", f"## {section}", ""]
            lines += (
                f"- {r.state} {r.name}" + f": {r.text}" * bool(r.text)
                for r in self.results
                if r.section == section
            )
        if self.figures:
            lines += ["", *self._table(), "", "## Targets", ""]
            lines += (f"- {line}" for line in self.targets())
        for result in filter(lambda result: result.details, self.results):
            lines += [
                "",
                f"## Output of {result.name}",
                "",
                "```",
                result.details,
                "```",
            ]
        return "\n".join(lines) + "\n"

    def _table(self) -> list[str]:
        first = next(iter(self.figures.values()))
        rows = [["", *_COLUMNS.values(), "Saves"], ["---"] * (len(_COLUMNS) + 2)]
        for name, figures in self.figures.items():
            seconds = (f"{figures[key]:.3f}" for key in _COLUMNS)
            rows.append([name, *seconds, str(figures["saves"])])
        return [
            f"In seconds, for {first['weights']:,} weights and "
            f"{first['bytes'] / 2**30:.2f} GiB of state:",
            "",
            *(f"| {' | '.join(row)} |" for row in rows),
        ]


def _machine(size: Size) -> str:
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    versions = ", ".join(
        f"{name} {installed.get(name, 'absent')}"
        for name in ("torch", "accelerate", "deepspeed")
    )
    device = "No GPU, so this is a rehearsal: no CUDA call is made"
    if size.device == "cuda":
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return f"{device}. {os.cpu_count()} cores; {versions}."
