"""asyncckpt with a throttled bucket, with and without its local tier."""

from __future__ import annotations

import math
import os
from datetime import timedelta
from typing import Any

from asyncckpt import AsyncCheckpointer, LocalTier
from benchmarks import nodes, throttled
from benchmarks.contenders.base import Contender, Finish
from benchmarks.job import Job
from benchmarks.spec import BUCKET_BYTES_PER_SECOND, CannotRun, Samples


class Bucket(Contender):
    """The ranks hold equal shares, so each gets an equal part of the bucket's rate."""

    syncs = True
    takes_urls = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._pacer = throttled.Pacer(BUCKET_BYTES_PER_SECOND / job.spec.ranks)
        self.checkpointer = AsyncCheckpointer(
            job.source,
            throttled.url_of(self.url),
            storage_options={"pacer": self._pacer},
            keep_last=2,
            every=timedelta(seconds=job.spec.every) if job.spec.every else None,
            **self.options(),
        )

    def options(self) -> dict[str, Any]:
        return {}

    def begin_run(self, step: int) -> None:
        """Give the bucket its first checkpoint. That is not measured, or throttled."""
        rate, self._pacer.bytes_per_second = self._pacer.bytes_per_second, math.inf
        self.checkpointer.save(step)
        self.checkpointer.wait()
        self._pacer.bytes_per_second = rate
        os.sync()

    def load(self, step: int) -> None:
        self.checkpointer.load()


class Local(Bucket):
    def options(self) -> dict[str, Any]:
        spec = self.job.spec
        folder = nodes.folder(spec, self.job.accelerator.process_index)
        every = spec.local_every
        if isinstance(every, float):
            every = timedelta(seconds=every)
        return {"local": LocalTier(folder, every)}

    def begin(self, step: int) -> Finish:
        self.checkpointer.maybe_save(step)
        return self.checkpointer.wait

    def own_figures(self) -> Samples:
        """Of the last save. `wait` also waits until the one before it is deleted."""
        metrics = self.checkpointer.metrics
        if metrics["checkpoint/local_replicas"] != 1:
            raise CannotRun("its local save has no replica")
        return {"complete": [metrics["checkpoint/local_seconds"]]}

    def load(self, step: int) -> None:
        super().load(step)
        metrics, spec = self.checkpointer.metrics, self.job.spec
        if metrics["checkpoint/load_run_bytes"]:
            raise CannotRun("its load read from the bucket")
        if spec.is_node_lost and not metrics["checkpoint/load_peer_bytes"]:
            raise CannotRun("its load fetched nothing, though a node was lost")
