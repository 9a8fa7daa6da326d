"""The ``asyncckpt`` logger."""

from __future__ import annotations

import logging
import sys

from asyncckpt.errors import printable

logger = logging.getLogger("asyncckpt")


class _Fallback(logging.Handler):
    """Shows our lines on stderr for as long as the program sets up no logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.handlers == [self] and not logging.root.handlers:
            try:
                sys.stderr.write(f"asyncckpt: {self.format(record)}\n")
            except (OSError, ValueError):  # a closed stderr must not fail a save
                self.handleError(record)


def _keep_text_as_text(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


logger.addHandler(_Fallback())
logger.addFilter(_keep_text_as_text)
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


class Pace:
    """Spaces out a repeated warning: each gap is twice the last, up to ten minutes."""

    def __init__(self, first_at: float, gap: float) -> None:
        self._next_at, self._gap = first_at, gap

    def is_due(self, now: float) -> bool:
        if now < self._next_at:
            return False
        self._next_at, self._gap = now + self._gap, min(2 * self._gap, 600.0)
        return True


def duration_text(seconds: float) -> str:
    """Write a time the way people read it, as in ``12 min``."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size_text(nbytes: float) -> str:
    """Write a byte count the way people read it, as in ``1.39 GiB``."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 2 if nbytes < 10 else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} TiB"
