"""The least that a local checkpoint with a replica can cost."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
import torch.distributed as dist

from benchmarks import nodes
from benchmarks.contenders.base import Finish
from benchmarks.contenders.floors import Copier, huge_pages, read_file, write_file
from benchmarks.job import Job
from benchmarks.spec import Samples

_PART_BYTES = 16 << 20


class Replicating(Copier):
    """Each rank writes its buffer, and sends it to the next, which writes it too.

    The three run at once. What arrives passes through two warm parts, in turn.
    """

    syncs = True
    takes_urls = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rank, self._ranks = job.accelerator.process_index, job.spec.ranks
        self._next, self._previous = ((self._rank + n) % self._ranks for n in (1, -1))
        self._group = dist.new_group(backend="gloo")
        self._threads = ThreadPoolExecutor(3)
        self._parts = [huge_pages(_PART_BYTES) for _ in range(2)]
        self._sizes = [0] * self._ranks
        if job.inner_optimizer.state:
            dist.all_gather_object(self._sizes, len(self.bytes), self._group)

    def begin(self, step: int) -> Finish:
        started = time.perf_counter()
        self.copy_out()
        return partial(self._replicate, step, started)

    def own_figures(self) -> Samples:
        return {"complete": [self._complete]}

    def read(self, step: int) -> None:
        """The last node is the one that may be lost."""
        own = partial(read_file, self._file(step, self._rank), [self.bytes])
        if self.job.spec.is_node_lost and self._rank == 0:
            self._at_once(own, partial(self._serve, self._file(step, self._previous)))
        elif self.job.spec.is_node_lost and self._rank == self._ranks - 1:
            for work in [self._receive(part, 0) for part in _cut(self.bytes)]:
                work.wait()
        else:
            own()

    def keep_replica(self, path: str, parts: Iterator[memoryview]) -> None:
        write_file(path, parts)

    def _replicate(self, step: int, started: float) -> None:
        os.makedirs(nodes.folder(self.job.spec, self._rank), exist_ok=True)
        self._at_once(
            partial(write_file, self._file(step, self._rank), [self.bytes]),
            partial(
                self.keep_replica, self._file(step, self._previous), self._arrivals()
            ),
            self._send_buffer,
        )
        dist.barrier(self._group)
        self._complete = time.perf_counter() - started
        for rank in self._rank, self._previous:
            with suppress(FileNotFoundError):
                os.unlink(self._file(step - 1, rank))

    def _send_buffer(self) -> None:
        for work in [self._send(part, self._next) for part in _cut(self.bytes)]:
            work.wait()

    def _arrivals(self) -> Iterator[memoryview]:
        """Each part is yielded while the next one is on its way."""
        parts = list(self._in_turn(self._sizes[self._previous]))
        work = self._receive(parts[0], self._previous)
        for number, part in enumerate(parts, 1):
            work.wait()
            if number < len(parts):
                work = self._receive(parts[number], self._previous)
            yield part

    def _serve(self, path: str) -> None:
        def parts() -> Iterator[memoryview]:
            """Each is sent once it has been read, beside the read of the next."""
            before = None
            for part in self._in_turn(os.path.getsize(path)):
                yield part
                work = self._send(part, self._previous)
                if before:
                    before.wait()
                before = work
            work.wait()

        read_file(path, parts())

    def _in_turn(self, nbytes: int) -> Iterator[memoryview]:
        for number, at in enumerate(range(0, nbytes, _PART_BYTES)):
            yield self._parts[number % 2][: nbytes - at]

    def _send(self, part: memoryview, rank: int) -> dist.Work:
        return self._group.send([torch.frombuffer(part, dtype=torch.uint8)], rank, 0)

    def _receive(self, part: memoryview, rank: int) -> dist.Work:
        return self._group.recv([torch.frombuffer(part, dtype=torch.uint8)], rank, 0)

    def _at_once(self, *calls: Callable[[], object]) -> None:
        for future in [self._threads.submit(call) for call in calls]:
            future.result()

    def _file(self, step: int, rank: int) -> str:
        return f"{nodes.folder(self.job.spec, self._rank)}/{step}-{rank}"


class Sending(Replicating):
    """It drops what it receives, so it cannot stand in for a lost node."""

    def keep_replica(self, path: str, parts: Iterator[memoryview]) -> None:
        for _ in parts:
            pass


def _cut(data: memoryview) -> list[memoryview]:
    return [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)]
