"""A parallel map that still works while the interpreter exits."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> list[Result]:
    """Return ``function(item)`` for each item, in order, ``workers`` at a time.

    After the first error no further item is started, and that error is raised. No
    call is still running when this returns or raises. Unlike an executor, it takes
    work after the main thread has ended.
    """
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []

    def work() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except BaseException as error:
                errors.append(error)

    def work_and_tell(ended: threading.Event) -> None:
        work()
        ended.set()

    started: list[tuple[threading.Thread, threading.Event]] = []
    try:
        for _ in range(min(workers, len(waiting)) - 1):
            ended = threading.Event()
            thread = threading.Thread(
                target=work_and_tell, args=(ended,), name="asyncckpt-io", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:  # no thread to be had: those we have will do
                break
            started.append((thread, ended))
        work()
    except BaseException as interrupt:
        errors.append(interrupt)
    # Ctrl-C must not leave a thread behind that still uses the caller's memory. An
    # interrupted join() marks a running thread as ended, hence the events.
    for thread, ended in started:
        while not ended.is_set():
            try:
                ended.wait()
            except BaseException as interrupt:
                errors.append(interrupt)
        thread.join()
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # a cycle through the traceback would pin the items
    return [results[index] for index in range(len(results))]
