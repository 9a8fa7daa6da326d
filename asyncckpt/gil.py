"""Keeps a busy Python thread from starving work that gives up the GIL very often."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from asyncckpt.interrupts import always

_TURN_SECONDS = 2e-5


@contextmanager
def short_turns() -> Iterator[None]:
    """After each torch or system call, such a thread would keep the GIL for 5 ms.

    This slows that thread down, so it is only for brief work, or while training waits.
    """
    before = sys.getswitchinterval()
    if before <= 2 * _TURN_SECONDS:  # Python rounds what it is given
        yield
        return
    with always(lambda: sys.setswitchinterval(before)):
        sys.setswitchinterval(_TURN_SECONDS)
        yield
