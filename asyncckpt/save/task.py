"""The thread of one save, and how the training thread hands over to it."""

from __future__ import annotations

import math
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from asyncckpt.distributed import Call
from asyncckpt.distributed.peers import job_store
from asyncckpt.errors import (
    CheckpointError,
    OutageError,
    UsageError,
    as_checkpoint_error,
    describe_error,
    rebuild_error,
)
from asyncckpt.load.checkpoint import Checkpoint
from asyncckpt.log import logger
from asyncckpt.save.monitor import SaveMonitor
from asyncckpt.save.outage import Newest
from asyncckpt.save.pending import Failure, Outcome
from asyncckpt.save.write import Staged
from asyncckpt.staging.stager import Stager
from asyncckpt.threads import Flag, Task

if TYPE_CHECKING:
    from asyncckpt.save.context import SaveContext

_THREAD = "asyncckpt-save"
_POLL_SECONDS = 0.05
_AWAITING_ON_COMMIT = "waiting for an earlier on_commit to return"


class SaveTask:
    """One save's progress, and the thread on which ``work`` finishes it.

    The training thread fills it in step by step. So wherever an error or an interrupt
    stops that, `end_call` knows what to write or to clean up.
    """

    def __init__(self, context: SaveContext, work: Callable[[SaveTask], None]) -> None:
        self.started = time.monotonic()
        self.context, self.rank, self.step = context, context.peers.rank, -1
        self.scratch: str | None = None  # the folder that hooks wrote to
        self.stager: Stager | None = None
        self.staged: Staged | None = None  # once the stager has started
        # The outcome if the call does not run to its end. It raises that error itself.
        self.failure = Failure(
            CheckpointError("The call of save was interrupted."), True
        )
        self.earlier_failures: list[Failure] = []
        self.outcome = Outcome()
        self.status = self.outcome.status
        self.monitor: SaveMonitor  # once the thread runs
        self._collectives = context.peers.collectives_so_far()
        self._timeouts = context.timeouts
        self._storage, self._peers = context.storage, context.peers
        self._saves = context.saves
        self._before = context.saves.latest
        self._turn = context.peers.last_arrival if context.peers.size > 1 else None
        self._store = job_store()
        self._arrived, self._pruned = Flag(), Flag()
        self.is_handed_over = False  # whether the call has done its part
        self.is_left_out = False  # a local save, for which the call took no snapshot
        self._landing_ended, self._has_landed = Flag(), False
        self._what = "a local save of step {}" if context.is_local_only else "save({})"
        self._is_followed = self._is_given_up = False
        self._give_up_after = math.inf  # in an outage, while training awaits the copies
        self._caller = threading.get_ident()
        self._thread = Task(_THREAD, lambda: self._run(work))

    @property
    def call(self) -> Call:
        step = self.step if self.step >= 0 else "?"
        text = f"{self._what.format(step)} to {self._storage.location}"
        return Call(text, (self._collectives, self.step))

    @property
    def holds_up_tier(self) -> bool:
        """Whether it is still landing, or could not land and so needs its buffer."""
        return not (self._has_landed or self.outcome.known.is_set())

    def call_error(self) -> CheckpointError:
        """Return a copy, since the training thread may be raising the error itself."""
        return rebuild_error(*describe_error(self.failure.error))

    def hand_over(self, staged: Staged) -> None:
        """Start the thread, and stay until the state is safe from change."""
        self.staged = staged
        # A window holds training up for the store. To give it up in an outage gains
        # nothing if training has ended, or has not moved since the last was given up.
        is_repeat = self.step == self._saves.outage.lost_step
        if staged.plan.slot_bytes and not (self.context.options.is_last or is_repeat):
            self._give_up_after = 0
        self._finish_copying(staged)

    def _finish_copying(self, staged: Staged) -> None:
        stager, has_thread = staged.stager, self._start_thread()
        stager.copy_rest()
        if has_thread:
            with self._awaiting_copies(f"save({self.step})"):
                stager.await_urgent()
        staged.stall = time.monotonic() - self.started
        stager.seal()
        if not has_thread:  # better a stall than no save
            self._thread.run_here()
        self.is_handed_over = True

    def start(self) -> None:
        """See that the save runs to its end. Call it before waiting for that."""
        if self.is_handed_over or (
            threading.get_ident() != self._caller and self._thread.is_started
        ):
            return
        if (staged := self.staged) and self._is_inside_hand_over():
            self._finish_copying(staged)
        else:  # A burst of interrupts has kept the call from ending it.
            self.end_call()

    def end_call(self) -> None:
        """Give up a save that was not handed over, and see that the thread runs.

        After an interrupt, call it again: the thread runs only once.
        """
        if not (self.is_handed_over or self.outcome.known.is_set()):
            self._is_given_up = self._saves.last_failed = True
            if stager := self.stager:
                stager.give_up(self.call_error())
        if not self._start_thread():
            self._thread.run_here()

    def _is_inside_hand_over(self) -> bool:
        """Whether this is a signal handler, under which the call is standing still."""
        return any(
            frame.f_code is SaveTask.hand_over.__code__
            and frame.f_locals["self"] is self
            for frame, _ in traceback.walk_stack(sys._getframe())
        )

    def _start_thread(self) -> bool:
        if self._thread.is_started or self._thread.is_over:
            return True
        self._saves.latest, self._peers.last_arrival = self, self._arrived
        if before := self._before:
            before._is_followed, before.status.follower = True, self.status
        return self._thread.start()

    def fence(self, stager: Stager) -> None:
        """Wait for the deferred copies. It runs before each step of an optimizer."""
        with self._awaiting_copies("The optimizer's step", is_stall=True):
            stager.fence()

    def _awaiting_copies(
        self, call: str, *, is_stall: bool = False
    ) -> AbstractContextManager[None]:
        # A save that drains is long over its copies, and holds nobody up.
        if self.outcome.known.is_set() or self._has_landed:
            return nullcontext()
        return self.status.awaited(
            call, give_up_after=self._give_up_after, is_stall=is_stall
        )

    def await_outcome(self, call: str, *, is_stall: bool = False) -> None:
        """Wait as a later save does, which takes this one's place in an outage."""
        if not self.outcome.known.is_set():
            with self.status.awaited(call, give_up_after=0, is_stall=is_stall):
                self.outcome.known.wait()

    def await_landing(self, call: str, *, is_stall: bool = False) -> None:
        """Wait until it has done all that it will in the local tier."""
        if not self._landing_ended.is_set():
            self.start()
            with self.status.awaited(call, is_stall=is_stall):
                self._landing_ended.wait()

    def hurry(self, seconds: float) -> None:
        self._timeouts.hurry(seconds)
        if before := self._before:
            before.hurry(seconds)

    def join(self, call: str, give_up_after: float, *, is_stall: bool) -> None:
        """Block until this save and all before it are over.

        Each has its deadlines, but ``on_commit`` may take as long as it needs.
        """
        refuse_inside_on_commit()
        self.start()
        is_stall &= not self._thread.is_over
        with self.status.awaited(call, give_up_after=give_up_after, is_stall=is_stall):
            while not self._thread.join(self._storage.timeout):
                if self.outcome.known.is_set() and self._saves.history.in_use:
                    logger.warning("Still waiting for on_commit to return.")

    # The methods below run on the save's own thread.

    def await_previous_prune(self) -> None:
        if before := self._before:
            self.status.stage = "waiting for the save before it to end"
            before._pruned.wait()

    @contextmanager
    def turn_to_arrive(self) -> Iterator[None]:
        """Make saves to several paths arrive in the order of their calls."""
        if self._turn:
            self._turn.wait()  # for an arrival, which has its own deadline
        try:
            yield
        finally:
            self._arrived.set()

    def await_previous_on_commit(self) -> None:
        """Wait for earlier callbacks, unless that would hold up a later save."""
        while self._before and not self._is_followed:
            if self._before._thread.join(_POLL_SECONDS):
                return
            self.status.stage = _AWAITING_ON_COMMIT
            self.status.end()  # or a slow callback would put saves off

    def let_next_save_begin(self) -> None:
        """Let the next save go on, then wait until the earlier ones have ended."""
        self._arrived.set()
        self._landing_ended.set()
        self._pruned.set()
        self.status.end()
        self.status.stage = _AWAITING_ON_COMMIT
        if self._before:
            self._before._thread.join()

    def end_landing(self, *, has_landed: bool) -> None:
        """Let the next local save begin."""
        if self.context.is_local_only:
            self._clean_up()
            self._saves.last_failed = False
            self.status.end()
            self.outcome.set(None)
        self._has_landed = has_landed
        self._landing_ended.set()

    def succeed(self, checkpoint: Checkpoint) -> None:
        self._clean_up()
        self._saves.metrics, self._saves.last_failed = checkpoint.metrics, False
        self.monitor.is_committed = True
        waited = self.staged.waited if self.staged else 0.0
        self._saves.outage.note_commit(Newest(self.step, self.started + waited))
        self.outcome.set(checkpoint)

    def fail(self, error: BaseException) -> None:
        self._clean_up()
        failure = self.failure
        if not self._is_given_up:  # else `save` has logged and raised it
            failure = Failure(as_checkpoint_error(self.monitor.agreed_error(error)))
            _drop_frames(error)
        if isinstance(failure.error, OutageError):
            self._lose(failure)
        else:
            self._saves.outage.note_failure(failure)
            if not self._is_given_up:
                self._report(self.call.text, failure)
        self.status.end()
        if not self.outcome.known.is_set():
            self.outcome.set(failure)

    def _lose(self, failure: Failure) -> None:
        outage = self._saves.outage
        outage.lost, outage.lost_step = failure, self.step
        if cause := self.monitor.storage.traffic.given_up_for:
            outage.note_given_up(cause, time.monotonic() - self.started)
        log = logger.debug if self.rank else logger.warning
        log("%s was given up: %s", self.call.text, failure.error)

    def call_on_commit(self, checkpoint: Checkpoint) -> None:
        self.status.stage = "running on_commit"
        try:
            assert self.context.options.on_commit
            self.context.options.on_commit(checkpoint)
        except BaseException as cause:
            error = CheckpointError(
                f"Step {checkpoint.step} is committed, but on_commit raised {cause!r}."
            )
            error.__cause__ = cause
            self._report("on_commit", Failure(error))
        finally:
            self._saves.history.in_use.discard(checkpoint._origin.saved_as)

    def _run(self, work: Callable[[SaveTask], None]) -> None:
        self.monitor = SaveMonitor(self.step, self.status, self._storage, self._peers)
        try:
            work(self)
        finally:  # a finished save must keep neither the model nor the buffer alive
            self.staged = self.stager = self._before = self._store = None
            self.status.follower = None
            self.monitor.stop()
            del self.context, self.monitor

    def _report(self, what: str, failure: Failure) -> None:
        self._saves.add_failure(failure)
        logger.error("[rank %d] %s failed: %s", self.rank, what, failure.error)

    def _clean_up(self) -> None:
        if stager := self.stager:
            stager.release(in_use=self._storage.abandoned)
        if self.scratch:
            shutil.rmtree(self.scratch, ignore_errors=True)


def refuse_inside_on_commit() -> None:
    if threading.current_thread().name == _THREAD:
        raise UsageError(
            "on_commit must not call the checkpointer: it runs as part of the save. "
            "Use the Checkpoint that it is given."
        )


def _drop_frames(error: BaseException) -> None:
    """Replace tracebacks by text, since their frames would keep the snapshot alive."""
    errors = [error]
    for each in errors:
        if not isinstance(each, CheckpointError) and each.__traceback__:
            lines = traceback.format_tb(each.__traceback__)
            each.add_note(f"In the background:\n{''.join(lines).rstrip()}")
        each.__traceback__ = None
        errors += (
            e for e in (each.__cause__, each.__context__) if e and e not in errors
        )
