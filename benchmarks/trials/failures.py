"""One life of a job that is killed again and again. `benchmarks.kills` runs them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator

from torch.utils.data import DataLoader

from benchmarks import contenders
from benchmarks.contenders.tier import Bucket
from benchmarks.job import Job, build, local
from benchmarks.lost_time import Ready, Resumed, Step
from benchmarks.spec import CannotRun, Samples, Spec
from benchmarks.text import Stream

_USUAL_STEPS = 3


def begin(spec: Spec) -> Samples:
    """Make the checkpoint that the first life resumes from."""
    job = build(spec)
    job.step()
    _contender(job).begin_run(1)
    return {"bytes": [job.state_bytes()]}


def live(spec: Spec) -> Iterator[Ready | Resumed | Step]:
    """Resume and train, until the process is killed."""
    job = build(spec, seed=1)
    train = _stepper(job)
    job.step()
    started = time.monotonic()
    # The machine's speed drifts, so each life times some steps with no checkpointer.
    usual = [_seconds_of(train) for _ in range(_USUAL_STEPS if spec.seconds else 0)]
    job.inner_optimizer.state.clear()
    job.meet()
    yield Ready(time.monotonic(), started, usual)

    checkpointer = _contender(job).checkpointer
    resumed = checkpointer.load()
    state = job.inner_optimizer.state.values()
    if not resumed or {int(local(each["step"])) for each in state} != {resumed.step}:
        raise CannotRun("its load did not restore the step that it named")
    metrics = checkpointer.metrics
    is_local = metrics.get("checkpoint/load_run_bytes") == 0
    yield Resumed(time.monotonic(), resumed.step, is_local)

    pending = None
    for step in itertools.count(resumed.step + 1):
        train()
        ended = time.monotonic()
        was_uploading = bool(pending and not pending.done())
        landed = int(checkpointer.metrics.get("checkpoint/local_step", 0))
        pending = checkpointer.maybe_save(step) or pending
        is_uploading = was_uploading or bool(pending and pending.step == step)
        yield Step(ended, step, is_uploading, landed)


def _contender(job: Job) -> Bucket:
    contender = contenders.find(job.spec.contender)(job)
    assert isinstance(contender, Bucket)
    return contender


def _stepper(job: Job) -> Callable[[], None]:
    def wait_for_device() -> None:
        time.sleep(job.spec.device_seconds)
        job.change()
        job.meet()

    if job.spec.device_seconds:
        return wait_for_device
    batches = iter(DataLoader(Stream(job), job.spec.batch[0]))
    return lambda: job.step(next(batches))


def _seconds_of(call: Callable[[], None]) -> float:
    start = time.monotonic()
    call()
    return time.monotonic() - start
