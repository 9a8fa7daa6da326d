"""Lets saves in flight finish when the program ends, and reports what failed."""

from __future__ import annotations

# Exit hooks run last-in, first-out, and this module's stops the executors that cloud
# clients need. So it must come before ours.
import concurrent.futures.thread  # noqa: F401
import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Protocol

from asyncckpt.errors import CheckpointError
from asyncckpt.save import buffers

# After an error other ranks may never come, and torchrun kills us within 30 s.
HURRIED_SECONDS = 20.0


class Drainable(Protocol):
    def drain(self, *, hurried: bool) -> Sequence[CheckpointError]:
        """Let all threads end. Return the errors that nobody has seen."""


_runs: list[tuple[int, Drainable]] = []
_has_begun = False


def drain_at_exit(run: Drainable) -> None:
    _runs.append((os.getpid(), run))


def drain_if_exiting() -> None:
    """A save from an ``atexit`` function comes after our hook, so it must block."""
    if _has_begun:
        _drain()


def _drain() -> None:
    global _has_begun
    _has_begun = True
    # Forked children run this hook too, and have none of their parent's threads.
    runs = [run for pid, run in _runs if pid == os.getpid()]
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    errors: list[CheckpointError] = []
    try:
        buffers.stop_warming()
        for run in runs:
            errors += run.drain(hurried=crashed)
    except KeyboardInterrupt:
        errors.append(
            CheckpointError("Interrupted: the last save may not have committed.")
        )
    if not errors:
        return
    with suppress(OSError, ValueError):
        for error in errors:
            sys.stderr.write("asyncckpt: the program ends with a failed save:\n")
            traceback.print_exception(error)
    if not crashed:
        _exit_with_failure()


def _exit_with_failure() -> None:
    """``sys.exit`` here leaves the code 0, and ``os._exit`` loses unflushed files."""
    if (
        multiprocessing.parent_process()
        and multiprocessing.get_start_method() != "spawn"
    ):
        for stream in (sys.stdout, sys.stderr):  # such a child is about to `_exit` too
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        os._exit(1)
    libc = ctypes.CDLL(None)
    at_exit = libc["__cxa_atexit"]
    at_exit.argtypes = [ctypes.c_void_p] * 3
    at_exit(ctypes.cast(libc._exit, ctypes.c_void_p), 1, None)
    at_exit(ctypes.cast(libc.fflush, ctypes.c_void_p), None, None)  # runs first


try:
    # Earlier than `atexit`: cloud clients need executors, which have stopped by then.
    threading._register_atexit(_drain)  # type: ignore[attr-defined]
except RuntimeError:  # first imported while the program ends
    _has_begun = True
