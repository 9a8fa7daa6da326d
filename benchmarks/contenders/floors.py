"""The least that a checkpoint can cost: no names, no hashes, no commit."""

from __future__ import annotations

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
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
        mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
        mapping.madvise(mmap.MADV_HUGEPAGE)
        whole = torch.frombuffer(mapping, dtype=torch.uint8)
        at = -whole.data_ptr() % _HUGE_PAGE
        self._buffer = whole[at : at + size]
        self.bytes = memoryview(mapping)[at : at + size]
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
        fd = os.open(self.file(step), os.O_RDONLY | os.O_DIRECT)
        done = 0
        while done < len(self.bytes):  # Linux moves at most 2 GiB in a call
            done += os.preadv(fd, [self.bytes[done:]], done)
        os.close(fd)

    def _write(self, step: int) -> None:
        os.makedirs(self.path(step), exist_ok=True)
        fd = os.open(self.file(step), os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        done = 0
        while done < len(self.bytes):
            done += os.pwrite(fd, self.bytes[done:], done)
        os.fsync(fd)
        os.close(fd)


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
