"""The least that a checkpoint can cost: no names, no hashes, no commit."""

from __future__ import annotations

import fcntl
import mmap
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from urllib.parse import urlsplit

import torch
from torch import Tensor

from benchmarks.contenders.base import Contender, Finish
from benchmarks.job import Job
from benchmarks.spec import CannotRun

_HUGE_PAGE = 2 << 20
_OBJECT_BYTES = 32 << 20


class Idle(Contender):
    """The control. What it seems to cost is the error of the method."""

    saves = False
    syncs = True

    def begin(self, step: int) -> Finish:
        return lambda: None


class Copier(Contender):
    """One ``_foreach_copy_`` to or from huge pages, warm from the first save on."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._live: list[Tensor] = []
        if job.inner_optimizer.state:
            self._allocate()
            self._buffer.zero_()

    def copy_out(self) -> None:
        torch._foreach_copy_(self._staged, self._live, non_blocking=True)
        self.job.settle()

    def load(self, step: int) -> None:
        if not self._live:
            self.job.allocate_moments()
            self._allocate()
        self.read(step)
        torch._foreach_copy_(self._live, self._staged, non_blocking=True)

    def read(self, step: int) -> None:
        raise NotImplementedError

    def file(self, step: int) -> str:
        return f"{self.path(step)}/{self.job.accelerator.process_index}"

    def _allocate(self) -> None:
        self._live = self.job.tensors()
        starts = [0, *accumulate(-(-t.nbytes // 64) * 64 for t in self._live)]
        size = -(-starts[-1] // mmap.PAGESIZE) * mmap.PAGESIZE
        self.bytes = huge_pages(size)
        self._buffer = torch.frombuffer(self.bytes, dtype=torch.uint8)
        if self.job.spec.device == "cuda":
            runtime = torch.cuda.cudart()
            if error := int(runtime.cudaHostRegister(self._buffer.data_ptr(), size, 0)):
                raise CannotRun(f"cudaHostRegister failed with error {error}")
        self._staged = [
            self._buffer[start : start + t.nbytes].view(t.dtype).view(t.shape)
            for start, t in zip(starts, self._live, strict=False)
        ]


class Floor(Copier):
    """One ``O_DIRECT`` write and an fsync; one direct read."""

    syncs = True
    takes_urls = False

    def begin(self, step: int) -> Finish:
        self.copy_out()
        return partial(self._write, step)

    def read(self, step: int) -> None:
        read_file(self.file(step), [self.bytes])

    def _write(self, step: int) -> None:
        os.makedirs(self.path(step), exist_ok=True)
        write_file(self.file(step), [self.bytes])


class Obstore(Copier):
    """Unsigned payloads, 16 requests at a time, all outside the GIL."""

    def __init__(self, job: Job) -> None:
        from obstore.store import S3Store

        super().__init__(job)
        self._store = S3Store(
            urlsplit(self.url).netloc,
            unsigned_payload=True,
            client_options={"allow_http": True, "timeout": "600s"},
        )
        self._threads = ThreadPoolExecutor(16)

    def begin(self, step: int) -> Finish:
        def put(key: str, part: memoryview) -> None:
            self._store.put(key, part, use_multipart=False)

        self.copy_out()
        return lambda: list(self._threads.map(put, *self._objects(step)))

    def read(self, step: int) -> None:
        def get(key: str, part: memoryview) -> None:
            data = torch.frombuffer(self._store.get(key).bytes(), dtype=torch.uint8)
            torch.frombuffer(part, dtype=torch.uint8).copy_(data)

        list(self._threads.map(get, *self._objects(step)))

    def _objects(self, step: int) -> tuple[list[str], list[memoryview]]:
        stem = urlsplit(self.file(step)).path.lstrip("/")
        starts = range(0, len(self.bytes), _OBJECT_BYTES)
        return (
            [f"{stem}-{at}" for at in starts],
            [self.bytes[at : at + _OBJECT_BYTES] for at in starts],
        )


def huge_pages(nbytes: int) -> memoryview:
    mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    mapping.madvise(mmap.MADV_HUGEPAGE)
    at = -torch.frombuffer(mapping, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return memoryview(mapping)[at : at + nbytes]


def read_file(path: str, parts: Iterable[memoryview]) -> None:
    with _direct(path, os.O_RDONLY) as fd:
        for part in parts:
            while part:  # Linux moves at most 2 GiB in a call
                part = part[os.readv(fd, [part]) or len(part) :]


def write_file(path: str, parts: Iterable[memoryview]) -> None:
    with _direct(path, os.O_WRONLY | os.O_CREAT) as fd:
        for part in parts:
            while part:
                part = part[os.write(fd, part) :]
        os.fsync(fd)


@contextmanager
def _direct(path: str, flags: int) -> Iterator[int]:
    fd = os.open(path, flags)
    try:
        with suppress(OSError):  # tmpfs refuses it before Linux 6.6
            fcntl.fcntl(fd, fcntl.F_SETFL, os.O_DIRECT)
        yield fd
    finally:
        os.close(fd)
