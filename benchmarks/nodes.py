"""Simulated nodes: each rank has a folder of its own, which a failure can take."""

from __future__ import annotations

from pathlib import Path

from benchmarks import meters
from benchmarks.spec import Spec


def folder(spec: Spec, rank: int) -> str:
    return f"{spec.tier}/node-{rank}"


def lose(spec: Spec, rank: int) -> None:
    meters.remove(folder(spec, rank))


def clean_up(spec: Spec) -> None:
    """DLRover picks its own places, and names them after the trial."""
    name = Path(spec.url).name
    for segment in Path("/dev/shm").glob(f"{name}_*"):
        segment.unlink()
    for path in spec.tier, f"/tmp/ckpt_sock/{name}":
        meters.remove(path)
