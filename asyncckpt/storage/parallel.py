"""A parallel map that still works while the interpreter exits."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from asyncckpt.interrupts import always, finishes_cleanup
from asyncckpt.threads import Task

Item = TypeVar("Item")
Result = TypeVar("Result")


@finishes_cleanup
def in_parallel(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> list[Result]:
    """Return ``function(item)`` for each item, in order, ``workers`` at a time.

    After the first error no further item is started, and that error is raised. No
    call is still running when this returns or raises, unless Ctrl-C is pressed again
    and again. Unlike an executor, it takes work after the main thread has ended.
    """
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[BaseException] = []
    tasks: list[Task] = []

    def work(kept: type[BaseException] = BaseException) -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = function(item)
            except kept as error:
                errors.append(error)

    def stop() -> None:
        waiting.clear()
        for task in tasks:
            task.cancel()
            task.join()

    # Ctrl-C must not leave a thread behind that still uses the caller's memory.
    with always(stop):
        for _ in range(min(workers, len(waiting)) - 1):
            tasks.append(Task("asyncckpt-io", work))
            if not tasks[-1].start():  # The threads that we have will do.
                break
        work(kept=Exception)  # An interrupt goes ahead of another thread's error.
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # a cycle through the traceback would pin the items
    return [results[index] for index in range(len(results))]
