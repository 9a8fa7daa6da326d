"""Saves to the nodes' own folders, and resumes from them."""

from __future__ import annotations

import gc
import time
from collections import defaultdict
from collections.abc import Callable

from benchmarks import contenders, meters, nodes
from benchmarks.contenders.tier import Bucket, Local
from benchmarks.job import Job, build
from benchmarks.spec import CannotRun, Samples, Spec
from benchmarks.trials.saving import await_idle, timed_save

# Not measured. Only after these does a save reuse the memory that an older one freed.
_FIRST_SAVES = 2


def save(spec: Spec) -> Samples:
    """Saves in a steady state, then loads of the last into the running job."""
    job, samples, last = build(spec), defaultdict(list), _FIRST_SAVES + spec.saves
    job.step()
    samples["bytes"].append(job.state_bytes())
    gc.collect()
    contender = contenders.find(spec.contender)(job)
    await_idle()
    if isinstance(contender, Bucket):
        contender.begin_run(0)
    if isinstance(contender, Bucket) and not isinstance(contender, Local):
        return samples | {"fingerprint": [job.fingerprint()]}
    for step in range(1, last + 1):
        job.change()
        figures = timed_save(job, contender, step)
        if step > _FIRST_SAVES:
            figures = {f: [v] for f, v in figures.items()} | contender.own_figures()
            for figure, values in figures.items():
                samples[figure] += values
    saved = job.fingerprint()
    for _ in range(spec.saves):
        job.change()
        samples["load"].append(_timed(job, lambda: contender.load(last)))
        if job.fingerprint() != saved:
            raise CannotRun("its load did not restore the saved state")
    return samples | {"fingerprint": [saved]}


def resume(spec: Spec) -> Samples:
    """A new job's load, with the making of its checkpointer."""
    job, kind = build(spec, seed=1), contenders.find(spec.contender)
    gc.collect()
    kept = []  # so that freeing it is not timed

    def load() -> None:
        kept.append(kind(job))
        kept[0].load(_FIRST_SAVES + spec.saves)

    figure = "restart_lost" if spec.is_node_lost else "restart"
    return {figure: [_timed(job, load)], "fingerprint": [job.fingerprint()]}


def _timed(job: Job, load: Callable[[], object]) -> float:
    meters.evict(nodes.folder(job.spec, job.accelerator.process_index))
    job.meet()
    start = time.perf_counter()
    load()
    job.settle()
    return time.perf_counter() - start
