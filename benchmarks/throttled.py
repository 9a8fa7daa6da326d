"""A slow store that takes no cores from training: a folder with paced transfers."""

from __future__ import annotations

import threading
import time
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

_PROTOCOL = "throttled"
_PIECE_BYTES = 1 << 20
# A real client has several requests in flight, so brief pauses cost it no bandwidth.
_FORGIVEN_SECONDS = 0.05


def url_of(folder: str) -> str:
    fsspec.register_implementation(_PROTOCOL, ThrottledFileSystem)
    return f"{_PROTOCOL}://{folder}"


class Pacer:
    """One link, which all reads and writes share."""

    def __init__(self, bytes_per_second: float) -> None:
        self.bytes_per_second = bytes_per_second
        self._free_at, self._lock = 0.0, threading.Lock()

    def wait_for(self, nbytes: int) -> None:
        with self._lock:
            now = time.perf_counter()
            start = max(self._free_at, now - _FORGIVEN_SECONDS)
            end = self._free_at = start + nbytes / self.bytes_per_second
        if end > now:
            time.sleep(end - now)


class ThrottledFileSystem(LocalFileSystem):
    """Listings and deletions are not slowed, and a request has no latency."""

    protocol = _PROTOCOL

    def __init__(self, pacer: Pacer, **options: Any) -> None:
        super().__init__(**options)
        self.pacer = pacer

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(path.removeprefix(f"{_PROTOCOL}://"))

    def cat_file(self, *arguments: Any, **options: Any) -> bytes:
        path, *rest = arguments
        data = LocalFileSystem().cat_file(self._strip_protocol(path), *rest, **options)
        self.pacer.wait_for(len(data))
        return data

    def _open(self, path: str, mode: str = "rb", **_: Any) -> LocalFileOpener:
        return _PacedFile(self._strip_protocol(path), mode, fs=self)


class _PacedFile(LocalFileOpener):
    def read(self, *arguments: Any) -> bytes:
        data = super().read(*arguments)
        self.fs.pacer.wait_for(len(data))
        return data

    def write(self, data: bytes) -> int:
        view = memoryview(data)
        for start in range(0, len(view), _PIECE_BYTES):
            self.fs.pacer.wait_for(super().write(view[start : start + _PIECE_BYTES]))
        return len(view)
