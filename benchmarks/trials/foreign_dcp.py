"""One DCP checkpoint, and a new job's load of it by DCP or by asyncckpt."""

from __future__ import annotations

import time

import torch.distributed.checkpoint as dcp

from asyncckpt import AsyncCheckpointer
from benchmarks import meters
from benchmarks.contenders.dcp import AppState
from benchmarks.job import build
from benchmarks.spec import Samples, Spec


def save(spec: Spec) -> Samples:
    job = build(spec)
    job.step()
    dcp.save({"app": AppState(job)}, checkpoint_id=f"{spec.url}/dcp")
    return {"bytes": [job.state_bytes()]}


def load(spec: Spec) -> Samples:
    """Load with no optimizer state and no warm memory, and then once more."""
    job, path, samples = build(spec, seed=1), f"{spec.url}/dcp", {}
    checkpointer = AsyncCheckpointer(job.source, f"{spec.url}/run")
    for figure in ("restart", "again"):
        if spec.data == "cold":
            meters.evict(path)
        job.meet()
        start = time.perf_counter()
        if spec.contender == "asyncckpt":
            checkpointer.load(path)
        else:
            dcp.load({"app": AppState(job)}, checkpoint_id=path)
        job.meet()
        samples[figure] = [time.perf_counter() - start]
        samples.setdefault("fingerprint", []).append(job.fingerprint())
        job.change()
    return samples
