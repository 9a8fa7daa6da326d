"""Decides, for one storage call, whether and when to try again."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from asyncckpt.errors import OutageError, StorageError
from asyncckpt.interrupts import always
from asyncckpt.log import logger
from asyncckpt.storage.backend import Backend, Fault
from asyncckpt.storage.local import LocalBackend
from asyncckpt.storage.traffic import Request, Traffic

_FEWEST_ATTEMPTS = 4
_MOST_DISK_ATTEMPTS = 6
_POLL_SECONDS = 0.02
_jitter = random.SystemRandom()  # the global generator belongs to the training run


class Stall(Fault):
    """An attempt that ran into its deadline, or was cancelled."""


class Retries:
    """``seconds`` limits retrying further, and then no outage is waited out.

    A call that ``is_once_only`` must not be repeated after a stall.
    """

    def __init__(
        self,
        backend: Backend,
        traffic: Traffic,
        timeout: float,
        *,
        seconds: float = math.inf,
        is_once_only: bool = False,
    ) -> None:
        self._backend, self._traffic, self._timeout = backend, traffic, timeout
        self._seconds, self._is_once_only = seconds, is_once_only
        self.request = Request()
        self.failures = 0
        # A silent connection is usually just dead. Replace it early, once; the next
        # one gets the whole timeout.
        self.silence_limit = (
            min(timeout / 4, 30.0) if backend.interruptible else timeout
        )

    @contextmanager
    def attempting(self) -> Iterator[None]:
        """Enclose an attempt, which first waits for a store that is down."""
        traffic = self._traffic
        with self._shown():
            while traffic.is_paused and not traffic.cancelled:
                time.sleep(_POLL_SECONDS)
            if traffic.cancelled:
                raise Stall("it was cancelled", "")
            yield

    def pause_or_raise(self, fault: Fault, what: str) -> None:
        traffic, request = self._traffic, self.request
        fault.__context__ = None  # a client library's error may quote credentials
        if isinstance(fault, Stall):
            if cancelled := traffic.cancelled:
                raise cancelled[0](f"Cannot {what}: {cancelled[1]}") from None
            self.silence_limit = self._timeout
            fault.is_repeatable = not self._is_once_only
        self.failures += 1
        request.failed_at = request.failed_at or time.monotonic()
        # After an early stall the store may be merely slow, which the probe will tell.
        if not (isinstance(fault, Stall) and fault.retryable):
            request.refused_at = request.refused_at or time.monotonic()
        request.cause = str(fault)
        is_outage = (
            traffic.waits_out_outages and fault.may_pass and self._seconds == math.inf
        )
        is_waited_out = is_outage and fault.is_repeatable
        if not is_waited_out and (not fault.retryable or self._exhausted(fault)):
            if is_outage:
                traffic.given_up_for = str(fault)
            count = f" ({self.failures} attempts)" if self.failures > 1 else ""
            raise (OutageError if is_outage else StorageError)(
                f"Cannot {what}: {fault}{count}. {fault.remedy}"
            ) from fault.__cause__
        is_news = self.failures == _FEWEST_ATTEMPTS and not is_outage
        log = logger.warning if is_news else logger.debug
        log("Cannot %s yet: %s. Trying again.", what, fault)
        longest = min(0.05 * 2 ** min(self.failures, 8), self._timeout / 10)
        self._pause(_jitter.uniform(longest / 2, longest))

    def _pause(self, seconds: float) -> None:
        traffic, end = self._traffic, time.monotonic() + seconds
        with self._shown():
            if not traffic.is_watched:
                time.sleep(seconds)
                return
            # Once paused, the next attempt comes as soon as the store is back.
            while time.monotonic() < end and not (
                traffic.cancelled or traffic.is_paused
            ):
                time.sleep(_POLL_SECONDS)

    @contextmanager
    def _shown(self) -> Iterator[None]:
        requests = self._traffic.requests
        with always(lambda: requests.discard(self.request)):
            requests.add(self.request)
            yield

    def _exhausted(self, fault: Fault) -> bool:
        if self.failures < _FEWEST_ATTEMPTS:
            return False
        if fault.unreached and not self._backend.has_answered:
            return True  # more likely a wrong address than an outage
        is_disk = isinstance(self._backend, LocalBackend)
        if is_disk and self.failures >= _MOST_DISK_ATTEMPTS:
            return True
        seconds = min(self._seconds, self._timeout, fault.retry_seconds)
        return time.monotonic() - (self.request.failed_at or 0.0) > seconds
