"""The outcome of a save, for whichever thread asks."""

from __future__ import annotations

from dataclasses import dataclass, field

from asyncckpt.errors import CheckpointError, WaitTimeoutError, seconds_of
from asyncckpt.interrupts import finishes_cleanup
from asyncckpt.load.checkpoint import Checkpoint
from asyncckpt.save.status import SaveStatus
from asyncckpt.threads import Flag


@dataclass(eq=False)
class Failure:
    """An error that the program must get to see, once."""

    error: CheckpointError
    raised: bool = False


def raise_first(failures: list[Failure]) -> None:
    if not failures:
        return
    first, *later = failures
    for failure in later:
        first.error.add_note(f"And after that: {failure.error}")
    try:
        raise first.error
    except CheckpointError:
        # Mark them only now: an interrupt from here on carries the error as its
        # context.
        for failure in failures:
            failure.raised = True
        raise


@dataclass(eq=False)
class Outcome:
    known: Flag = field(default_factory=Flag)
    value: Checkpoint | Failure | None = None
    status: SaveStatus = field(default_factory=SaveStatus)

    def set(self, value: Checkpoint | Failure | None) -> None:
        """A save that was only for the local tier has no value, unless it failed."""
        self.value = value
        self.known.set()


class PendingSave:
    """A save that goes on in the background. Any one rank may ask about it."""

    step: int

    def __init__(self, step: int, outcome: Outcome) -> None:
        self.step = step
        self._outcome = outcome

    def done(self) -> bool:
        """Whether it has committed or failed. Never blocks."""
        return self._outcome.known.is_set()

    @finishes_cleanup
    def result(self, timeout: float | None = None) -> Checkpoint:
        """Block until it has committed, or raise the reason why it did not.

        After ``timeout`` seconds it raises ``WaitTimeoutError``, and the save goes on.
        """
        if timeout is not None:
            timeout = 0 if timeout == 0 else seconds_of(timeout, "timeout")
        if not self.done():
            with self._outcome.status.awaited("result()", is_stall=True):
                self._outcome.known.wait(timeout)
        if not self.done():
            raise WaitTimeoutError(
                f"The save of step {self.step} is still in flight after {timeout:g} s."
            )
        value = self._outcome.value
        if isinstance(value, Failure):
            raise_first([value])
        assert isinstance(value, Checkpoint)
        return value

    def __repr__(self) -> str:
        value = self._outcome.value
        state = "failed" if isinstance(value, Failure) else "committed"
        return f"<PendingSave of step {self.step}, {state if value else 'in flight'}>"
