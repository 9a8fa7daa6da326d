"""Runs in a loader's workers: reports their random state, and gives it back."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.utils.data import get_worker_info

from asyncckpt.state import rng
from asyncckpt.state.data import settings
from asyncckpt.state.data.schema import Workers


class Report(NamedTuple):
    """A batch on its way out of a worker. torch pins the inside of a named tuple."""

    batch: Any
    worker: int
    drawn: dict[str, bytes]


class Recorder:
    """Stands in for a loader's ``worker_init_fn`` and ``collate_fn``."""

    def __init__(self, init_fn: Any, collate_fn: Any, saved: Workers) -> None:
        self._init_fn, self._collate_fn, self._saved = init_fn, collate_fn, saved

    def start(self, worker: int) -> None:
        if self._init_fn is not None:
            self._init_fn(worker)
        info: Any = get_worker_info()
        parts = settings.dataset_parts(info.dataset, self._collate_fn)
        self._worker = worker
        self._generators = rng.host_generators() | settings.generators(parts)
        self._initial = {name: rng.pack(g) for name, g in self._generators.items()}
        for name, packed in self._saved.get(worker, {}).items():
            if name in self._generators:
                rng.unpack(self._generators[name], packed)

    def collate(self, samples: Any) -> Any:
        batch = self._collate_fn(samples)
        # The worker's seed brings back any generator that it has not drawn from.
        drawn = {
            name: packed
            for name, generator in self._generators.items()
            if (packed := rng.pack(generator)) != self._initial[name]
        }
        return Report(batch, self._worker, drawn) if drawn else batch
