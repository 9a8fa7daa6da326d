"""CPU time, memory and the page cache, on Linux."""

from __future__ import annotations

import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
import psutil


def cpu_seconds() -> float:
    """Of all threads, in user space and the kernel, with any helper processes."""
    children = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in children)


class PeakMemory:
    """How far resident memory has risen above what it was at construction."""

    def __init__(self) -> None:
        self.forget_peak()
        self._before = _status("VmRSS")

    def forget_peak(self) -> None:
        """What is still resident goes on counting."""
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def extra_bytes(self) -> int:
        children = psutil.Process().children(recursive=True)
        private = sum(child.memory_full_info().uss for child in children)
        return _status("VmHWM") - self._before + private


def disk_bytes_read() -> int:
    """What this process has fetched from block devices, past the page cache."""
    return psutil.Process().io_counters().read_bytes


def is_local(url: str) -> bool:
    return "://" not in url


def sync_tree(folder: str) -> None:
    """fsync each file and folder, and the folder above."""
    for path in (*_tree(folder), os.path.dirname(folder)):
        with suppress(FileNotFoundError), _opened(path) as fd:  # another rank's draft
            os.fsync(fd)


def evict(folder: str) -> None:
    """Drop the files from the page cache, which needs no privilege once synced."""
    if is_local(folder):
        for path in _tree(folder):
            with _opened(path) as fd:
                os.fsync(fd)
                os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def remove(url: str) -> None:
    if is_local(url):
        shutil.rmtree(url, ignore_errors=True)
        os.sync()  # or the next save would pay for the deletion
    else:
        filesystem, path = fsspec.url_to_fs(url, skip_instance_cache=True)
        if files := filesystem.find(path):
            filesystem.rm(files)


@contextmanager
def gil_bound_loop(running: bool = True) -> Iterator[None]:
    """A training loop at its worst: pure Python, which never offers the GIL."""
    stop: list[bool] = []

    def spin() -> None:
        while running and not stop:
            pass

    thread = threading.Thread(target=spin, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.append(True)
        thread.join()


def _tree(folder: str) -> Iterator[str]:
    for parent, _, names in os.walk(folder, topdown=False):
        yield from (os.path.join(parent, name) for name in names)
        yield parent


@contextmanager
def _opened(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY)
    try:
        yield fd
    finally:
        os.close(fd)


def _status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))
