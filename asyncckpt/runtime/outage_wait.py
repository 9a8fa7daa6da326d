"""Lets the reads of a load wait for a store that is down, under ``max_outage``."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from asyncckpt.errors import StorageError
from asyncckpt.interrupts import always
from asyncckpt.log import Pace, duration_text, logger
from asyncckpt.storage import Storage
from asyncckpt.storage.health import StoreHealth
from asyncckpt.storage.traffic import Traffic
from asyncckpt.threads import Flag, Task

_CHECK_SECONDS = 0.1
_WARNING_GAP_SECONDS = 30.0


@contextmanager
def waiting_out(storage: Storage, limit: float | None) -> Iterator[Storage]:
    """Yield a view of ``storage`` whose calls sit out ``limit`` seconds of outage."""
    if limit is None:
        yield storage
        return
    traffic, health, done = Traffic(), StoreHealth(may_write=False), Flag()
    view, deadline = storage.watched(traffic), time.monotonic() + limit

    def watch() -> None:
        pace = Pace(-math.inf, _WARNING_GAP_SECONDS)
        try:
            while not done.wait(_CHECK_SECONDS):
                if cause := health.check(view):
                    _warn_or_cancel(view, cause, limit, deadline, pace)
        finally:
            traffic.end()

    def stop() -> None:
        done.set()
        task.cancel()
        task.join()
        health.stop()
        traffic.end()

    task = Task("asyncckpt-monitor", watch)
    with always(stop):
        if task.start():  # or nothing would end the wait
            traffic.watch(retry_until=deadline)
        yield view


def _warn_or_cancel(
    storage: Storage, cause: str, limit: float, deadline: float, pace: Pace
) -> None:
    now, quiet = time.monotonic(), storage.traffic.quiet_seconds()
    # Late in a long load, a store still gets `timeout`, as it does without the option.
    if now > deadline and quiet > min(storage.timeout, limit):
        storage.traffic.cancelled = (
            StorageError,
            f"the store is down ({cause}), and max_outage ({duration_text(limit)}) has "
            "run out. Check the store, its address and the network.",
        )
    elif pace.is_due(now):
        logger.warning(
            "%s has been down for %s: %s. The load waits for it for up to %s more. If "
            "it should be up, check its address.",
            storage.location,
            duration_text(quiet),
            cause,
            duration_text(max(deadline - now, 0)),
        )
