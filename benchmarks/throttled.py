"""A slow store that takes no cores from training: a folder with paced writes."""

from __future__ import annotations

import time
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

_PROTOCOL = "throttled"
_PIECE_BYTES = 1 << 20


def url_of(folder: str) -> str:
    fsspec.register_implementation(_PROTOCOL, ThrottledFileSystem)
    return f"{_PROTOCOL}://{folder}"


class ThrottledFileSystem(LocalFileSystem):
    """The rate is for each open file. Reads are not slowed."""

    protocol = _PROTOCOL

    def __init__(self, bytes_per_second: float, **options: Any) -> None:
        super().__init__(**options)
        self.bytes_per_second = bytes_per_second

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(path.removeprefix(f"{_PROTOCOL}://"))

    def _open(self, path: str, mode: str = "rb", **_: Any) -> LocalFileOpener:
        return _PacedFile(self._strip_protocol(path), mode, fs=self)


class _PacedFile(LocalFileOpener):
    def write(self, data: bytes) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            written = super().write(view[start : start + _PIECE_BYTES])
            time.sleep(written / self.fs.bytes_per_second)
        return len(view)
