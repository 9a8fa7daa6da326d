"""The part of a save that runs on the training thread."""

from __future__ import annotations

import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from numbers import Number
from typing import Any

from asyncckpt.errors import (
    HostMemoryError,
    UsageError,
    as_checkpoint_error,
    whole_number,
)
from asyncckpt.format.values import decode_metadata, encode_metadata
from asyncckpt.log import logger
from asyncckpt.ranks import Call
from asyncckpt.ranks.peers import collectives_so_far
from asyncckpt.run import shutdown
from asyncckpt.run.flight import Flight, Route, refuse_inside_on_commit
from asyncckpt.run.options import Options
from asyncckpt.run.other_paths import warn_if_read_elsewhere
from asyncckpt.run.pending import Failure, PendingSave
from asyncckpt.run.run import Run, all_runs, raise_first
from asyncckpt.save.saving import Request
from asyncckpt.save.snapshot import Snapshot, collector_paused
from asyncckpt.state.capture import capture
from asyncckpt.state.hooks import Hooks
from asyncckpt.state.sources import Source


def start_save(
    run: Run,
    source: Source,
    options: Options,
    step: int,
    metadata: Mapping[str, Any] | None,
) -> PendingSave:
    started = time.monotonic()
    refuse_inside_on_commit()
    source.check_process_group()
    peers = options.peers()
    route = Route(
        run.storage(options),
        run.history,
        peers,
        options,
        run.on_checkpoint,
        run.on_failure,
    )
    collectives = collectives_so_far() if peers.size > 1 else 0
    number = -1

    def send(load: Request | Failure) -> Flight:
        text = f"save({number if number >= 0 else '?'}) to {run.location}"
        run.flight = Flight(route, Call(text, (collectives, number)), load, run.flight)
        run.flight.start()
        return run.flight

    try:
        number = whole_number(step, "step")
        request = _request(run, source, options, number, metadata, started)
    except BaseException as error:
        # The others must hear of it, or they would wait for this rank's files.
        failure = Failure(as_checkpoint_error(error), raised=True)
        run.on_failure(failure)
        logger.error("[rank %d] save(%r) failed: %s", peers.rank, step, failure.error)
        send(failure)
        shutdown.drain_if_exiting()
        if isinstance(error, Exception):
            raise failure.error from failure.error.__cause__
        raise
    earlier = run.on_snapshot()
    pending = PendingSave(number, send(request).outcome)
    run.schedule.note(number)
    shutdown.drain_if_exiting()
    # Only now, so that ranks stay in step whichever of them saw the error before.
    raise_first(earlier)
    return pending


def _request(
    run: Run,
    source: Source,
    options: Options,
    step: int,
    metadata: Mapping[str, Any] | None,
    started: float,
) -> Request:
    frozen = _freeze(metadata, options)
    waited = 0.0
    if run.flight and not run.flight.outcome.known.is_set():
        run.flight.outcome.known.wait()
        waited = time.monotonic() - started
    run.drop_fence()
    with ExitStack() as undo:
        scratch = None
        hooks = Hooks(source.accelerator)
        if options.run_hooks and hooks.on_save:
            scratch = tempfile.mkdtemp(prefix="asyncckpt-")
            undo.callback(shutil.rmtree, scratch, ignore_errors=True)
            hooks.save(scratch)
        elif not options.run_hooks:
            warn_of_hooks(run, hooks, options)
        if options.peers().rank == 0:
            warn_if_read_elsewhere(run, source)
        snapshot = _snapshot(run, source, options)
        undo.pop_all()
    run.lift_fence = snapshot.lift_fence
    return Request(
        step, frozen, snapshot, scratch, started, waited, time.monotonic() - started
    )


@collector_paused()
def _snapshot(run: Run, source: Source, options: Options) -> Snapshot:
    job = run.job(source, options)
    state = capture(job, overlap=options.overlap)
    plan = run.planner.plan(state, job.layout.rank)
    try:
        return Snapshot(state, plan)
    except HostMemoryError:  # a save to another path may be about to free a buffer
        for other in all_runs():
            other.join()
        return Snapshot(state, plan)


def warn_of_hooks(run: Run, hooks: Hooks, options: Options) -> None:
    if (hooks.on_save or hooks.on_load) and not run.warned_of_hooks:
        run.warned_of_hooks = True
        if options.peers().rank == 0:
            logger.warning(
                "The Accelerator has save_state or load_state pre-hooks, which are not "
                "run. Pass run_hooks=True to run them and keep the files they write."
            )


def _freeze(metadata: Mapping[str, Any] | None, options: Options) -> bytes:
    frozen = encode_metadata(metadata)
    if best := options.retention.best:
        value = decode_metadata(frozen).get(best.metric)
        if not isinstance(value, Number | None):
            raise UsageError(
                f"metadata[{best.metric!r}] must be a number, since keep_best ranks by "
                f"it, not a {type(value).__name__}."
            )
    return frozen
