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


def size_text(nbytes: float) -> str:
    """Write a byte count the way people read it, as in ``1.39 GiB``."""
    for unit in ("B", "KiB", "MiB", "GiB"):
        if nbytes < 1024:
            return f"{nbytes:.{0 if unit == 'B' else 2 if nbytes < 10 else 1}f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} TiB"
