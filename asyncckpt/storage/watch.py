"""A deadline for calls that have none: seconds without progress."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeVar

Result = TypeVar("Result")

_GRACE_SECONDS = 2.0


class Stalled(Exception):
    """An attempt made no progress for too long, and was given up."""


class Line(Protocol):
    """A connection that another thread can observe and cut."""

    def traffic(self) -> int: ...

    def cut(self) -> None: ...


class Watch:
    """Runs one attempt on a thread of its own while the caller keeps the time.

    A dead network mount, a name look-up and a blocking socket all ignore timeouts,
    so only a second thread can keep a deadline for every back end.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._idle_seconds = 0.0
        self._lock = threading.Lock()
        self._lines: dict[Line, int] = {}
        self._given_up = False
        self._ended = threading.Event()

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    def moved(self) -> None:
        """Report progress. It raises in an attempt that was given up, to end it."""
        self.check()
        self._idle_seconds = 0.0

    def check(self) -> None:
        """Raise in an attempt that was given up."""
        if self._given_up:
            raise Stalled

    @contextmanager
    def using(self, line: Line) -> Iterator[None]:
        """Count the traffic on ``line`` as progress, and cut it on giving up."""
        with self._lock:
            self.check()
            self._lines[line] = line.traffic()
        try:
            yield
        finally:
            with self._lock:
                del self._lines[line]

    def run(self, attempt: Callable[[Watch], Result]) -> Result:
        """Return what ``attempt`` returns, or raise its error or :class:`Stalled`."""
        results: list[Result] = []
        errors: list[BaseException] = []

        def work() -> None:
            try:
                results.append(attempt(self))
            except BaseException as error:
                errors.append(error)
            self._ended.set()

        thread = threading.Thread(target=work, name="asyncckpt-io", daemon=True)
        try:
            try:
                thread.start()
            except RuntimeError:  # no thread to be had: better no deadline than no save
                work()
            self._wait()
        except BaseException:
            self._give_up()
            raise
        if errors:
            raise errors.pop()
        return results[0]

    def _wait(self) -> None:
        interval = min(1.0, self.timeout / 8)
        while not self._ended.wait(interval):
            # Counted, not read from a clock: the time that this process spent
            # suspended, or shut out by the GIL, is not the store's fault.
            self._idle_seconds += interval
            with self._lock:
                for line, before in self._lines.items():
                    if (now := line.traffic()) > before:
                        self._lines[line] = now
                        self.moved()
            if self._idle_seconds > self.timeout:
                raise Stalled

    def _give_up(self) -> None:
        with self._lock:
            self._given_up = True
            connected = bool(self._lines)
            for line in self._lines:
                line.cut()
        self._ended.wait(
            _GRACE_SECONDS if connected else min(_GRACE_SECONDS, self.timeout / 4)
        )
