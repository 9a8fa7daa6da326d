"""Decides when ``maybe_save`` saves. All ranks come to the same answer."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from asyncckpt.distributed.peers import PeerCache, Peers
from asyncckpt.errors import CheckpointError
from asyncckpt.format import hashes
from asyncckpt.interrupts import entry_point
from asyncckpt.log import logger
from asyncckpt.runtime.budget import Budget
from asyncckpt.runtime.ledger import Ledger
from asyncckpt.runtime.options import Options
from asyncckpt.runtime.signals import Listener, SignalHandlers
from asyncckpt.runtime.trigger import Boundaries, SaveReason, SaveTrigger
from asyncckpt.save.outage import Outage

# One signal reaches the ranks at different times, and some of them twice.
_SAME_SIGNAL_SECONDS = 30.0
# A longer wait for the lock means that the ranks were agreeing, which is a cost too.
_NOTICED_SECONDS = 2e-4


class StepPolicy:
    """Makes a save due whenever the step passes a multiple of ``every``."""

    def __init__(self, saved_step: int | None) -> None:
        self._saved_step = saved_step  # of the last save or load
        self._last_step: dict[int, int] = {}  # since then, for each `every`

    def is_due(self, step: int, every: int) -> bool:
        before = max(step - 1, 0) if self._saved_step is None else self._saved_step
        before = self._last_step.get(every, before)
        self._last_step[every] = step
        return step // every > before // every


class Schedule:
    """Combines the reasons to save. All but the step need the other ranks."""

    def __init__(
        self,
        path: str,
        handlers: SignalHandlers,
        peers: PeerCache,
        ledger: Ledger,
        outage: Outage,
    ) -> None:
        self._handlers, self._peers, self._ledger = handlers, peers, ledger
        self._outage = outage
        self.preempted = False
        self._is_for_signal = False  # the save that is about to begin
        self._channel = f"schedule/{hashes.digest(path.encode(errors='replace'))[:12]}"
        self._listener = Listener()
        self._listening = False
        self._answered: dict[str, float] = {}  # when a save last began for each signal
        self._boundaries = Boundaries()
        self._trigger: SaveTrigger | None = None
        self._steps = StepPolicy(None)
        self._since = time.monotonic()  # the last save or load
        self._seconds: float | None = None  # on rank 0, whose clock decides
        self._budget: Budget | None = None
        self._affordable_at = math.inf  # infinite until the last save's cost is known
        self._is_rank_0 = False

    def listen(self, options: Options) -> None:
        if options.signals:
            if not self._listening and self.preempted:  # a new job in the same process
                self.preempted, self._answered = False, {}
                self._listener = Listener()
            self._handlers.listen(self._listener, options.signals)
            self._listening = True

    def note(self, step: int, age: float = 0.0) -> None:
        """Record that a save or a load has brought the run to ``step``.

        ``age`` is the seconds that an interval has run by now.
        """
        self._steps, self._since = StepPolicy(step), time.monotonic() - age

    @contextmanager
    def saving(self) -> Iterator[bool]:
        """Enclose a call of ``save``, which stands in for one agreed by the clock.

        Ranks agree on no such save once any of them is in here, so all drop the same.
        It yields whether the save answers a signal.
        """
        with self._ledger.saving():
            with self._boundaries.lock:
                self._boundaries.keep_only_signals()
                self._affordable_at = math.inf
            is_for_signal, self._is_for_signal = self._is_for_signal, False
            yield is_for_signal

    @entry_point
    def is_due(self, step: int, options: Options) -> bool:
        """Whether to save now. Call it once at each update boundary."""
        every, ledger = options.every, self._ledger
        due = isinstance(every, int) and self._steps.is_due(step, every)
        self._outage.remind()
        if not options.needs_trigger:
            ledger.end_step()
            return due
        if not self._listening:
            self._handlers.listen(self._listener, options.signals)
        peers = self._peers.find(options.process_group, options.timeout)
        self._is_rank_0 = peers.rank == 0
        if isinstance(every, timedelta) and peers.rank == 0:
            self._seconds = every.total_seconds()
        if isinstance(every, Budget):
            self._budget = every
        error = self._keep_trigger_running(peers, options) if peers.size > 1 else None
        # Count the boundary before raising anything, or this rank would lag for good.
        due |= self._pass_boundary(step, peers)
        # Only now, so that a step with no save in flight lies between any two saves.
        is_cost_known = not (due or ledger.is_in_flight)
        ledger.end_step()
        if self._budget and is_cost_known:
            self._affordable_at = self._budget.due_at(ledger.meter)
        if error and not due:  # If a save is due, it will raise the same error.
            raise error
        return due

    def stop(self) -> None:
        self._listening, self._seconds, self._budget = False, None, None
        self._handlers.stop_listening(self._listener)
        self.stop_trigger()
        self.warn_if_unanswered()

    def stop_trigger(self) -> None:
        if self._trigger:
            self._trigger.stop()
            self._trigger = None

    def warn_if_unanswered(self) -> None:
        if not self.preempted and (name := self._unanswered()):
            self._listener.heard.clear()
            logger.warning(
                "Got %s, but no step was saved for it: that takes further calls of "
                "maybe_save, on every rank.",
                name,
            )

    def _pass_boundary(self, step: int, peers: Peers) -> bool:
        boundaries, asked = self._boundaries, time.monotonic()
        with boundaries.lock:
            if (held := time.monotonic() - asked) > _NOTICED_SECONDS:
                self._ledger.meter.hold(held)
            if peers.size == 1 and (reason := self._reason()).is_wanted:
                boundaries.agree(boundaries.passed, reason.signal)
            if not (due := boundaries.advance(step)):
                return False
            self._since = time.monotonic()
            if signal := next(filter(None, map(boundaries.agreed.get, due)), None):
                self.preempted = self._is_for_signal = True
                for name in (signal, *self._listener.heard):
                    self._answered[name] = self._since
            for beyond in due:
                del boundaries.agreed[beyond]
        if signal and peers.rank == 0:
            logger.warning("Got %s, so all ranks save step %d.", signal, step)
        return True

    def _keep_trigger_running(
        self, peers: Peers, options: Options
    ) -> CheckpointError | None:
        """Start the trigger if need be. Return the error that ended the last one."""
        trigger, error = self._trigger, None
        if trigger and (trigger.has_stopped or trigger.peers is not peers):
            error = trigger.error if trigger.peers is peers else None
            self.stop_trigger()
        if self._trigger is None:
            timeouts = options.timeouts(peers)
            self._trigger = SaveTrigger(
                peers, self._channel, timeouts, self._boundaries, self._reason
            )
        self._trigger.start()
        return error

    def _reason(self) -> SaveReason:
        agreed = list(self._boundaries.agreed.values())
        signal, now = None if any(agreed) else self._unanswered(), time.monotonic()
        if agreed or self._ledger.is_in_flight:
            return SaveReason(signal, is_busy=True)
        if self._outage.wants_save:
            return SaveReason(signal, is_behind=True)
        delay = max(self._affordable_at - now, 0.0) if self._budget else 0.0
        if delay == math.inf or self._outage.health.is_silent:
            return SaveReason(signal, delay=None)
        is_time = bool(self._seconds and now - self._since >= self._seconds)
        is_due = is_time or bool(self._budget and self._is_rank_0)
        return SaveReason(signal, is_due, delay=delay)

    def _unanswered(self) -> str | None:
        for name, heard in self._listener.heard.copy().items():
            if heard > self._answered.get(name, -math.inf) + _SAME_SIGNAL_SECONDS:
                return name
        return None
