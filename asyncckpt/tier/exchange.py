"""Lets the ranks read each other's folders, for the length of one save or load.

A rank that wants bytes posts its name in the c10d store. The other starts a thread for
it, both open a `Link`, and that thread answers requests until the link is closed. So no
connection outlives the call, and none that has failed is used again.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import msgspec

from asyncckpt.distributed import Rendezvous
from asyncckpt.distributed.link import Link, LinkError
from asyncckpt.distributed.store import polling
from asyncckpt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    HostMemoryError,
    RankError,
    StorageError,
)
from asyncckpt.format import hashes
from asyncckpt.format.manifest import Attachment, IndexFile, ShardFile
from asyncckpt.interrupts import Mutex, always
from asyncckpt.log import logger
from asyncckpt.staging.buffers import Buffer, pool
from asyncckpt.storage import NoSuchFile, Storage
from asyncckpt.threads import Flag, Task
from asyncckpt.tier.placement import Placement

# What the tier's disk, its memory and its peers can do wrong. None of it ends training.
TIER_ERRORS = (StorageError, DamagedCheckpointError, HostMemoryError)

# Each part costs a few turns of the GIL, and the server holds one for each answer.
_PART_BYTES = 16 << 20
_MESSAGE_BYTES = 8192
_MOST_ANSWERS = 4
# A second link keeps a node busy. In a large job its ranks have clients enough.
_MOST_LINKS, _LINKS_TO_NODE, _LARGE_JOB_RANKS = 8, 2, 64
_IDLE_SECONDS = 86400.0  # A link ends when its client closes it, or dies.
_LEAVE_SECONDS = 5.0
_Request = tuple[bytes, int, int]  # a file's name, where to start, and how many bytes


class NoCopy(DamagedCheckpointError):
    """No node could give the bytes that were asked for."""


class SpareBuffers:
    """Buffers that are reused, since fresh pages cost more than a copy."""

    def __init__(self) -> None:
        self._idle: list[Buffer] = []

    @contextmanager
    def lend(self, nbytes: int) -> Iterator[memoryview]:
        """After an error the buffer is dropped: a call may still be using it."""
        buffer = None
        with suppress(IndexError):
            buffer = self._idle.pop()
        if buffer is None or buffer.nbytes < nbytes:
            buffer = pool.allocate(nbytes)
        yield buffer.bytes[:nbytes]
        self._idle.append(buffer)

    def clear(self) -> None:
        self._idle = []


@dataclass
class _Lane:
    lock: Mutex = field(default_factory=Mutex)
    link: Link | None = None


class Exchange:
    """Every rank enters it, and leaves only after a round that follows the last read.

    Any thread may `fetch`. A drain seldom needs a peer, so it looks less often.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        storage: Storage,
        placement: Placement,
        scratch: SpareBuffers,
        *,
        is_drain: bool,
    ) -> None:
        self._rendezvous, self._peers = rendezvous, rendezvous.peers
        self._prefix = f"{rendezvous.token}/{'drain' if is_drain else 'tier'}"
        self.storage, self._placement, self._scratch = storage, placement, scratch
        self._longest_pause = 1.0 if is_drain else 0.02
        self._lanes = [_Lane() for _ in range(_MOST_LINKS)]
        self._turns, self._numbers = itertools.count(), itertools.count()
        self._unreachable: dict[int, str] = {}  # the reason, by node
        self._warned: set[tuple[int, str]] = set()
        self._posted: list[str] = []
        self._is_over, self._answering = Flag(), threading.Semaphore(_MOST_ANSWERS)
        self._tasks = [Task("asyncckpt-listen", self._listen)]
        self._if_interrupted = always(self._leave)

    def __enter__(self) -> Self:
        self._if_interrupted.__enter__()
        if len(self._placement.nodes) > 1:
            self._tasks[0].start()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: object
    ) -> None:
        if error is not None:  # first, so that no rank waits for this one to answer
            self._rendezvous.fail(error)
        self._if_interrupted.__exit__()

    def post(self, key: str, data: bytes) -> None:
        """Leave something in the c10d store, for the ranks that ask after a round."""
        self._posted.append(key)
        self._peers.client.put(f"{self._prefix}/{key}", data)

    def posted(self, key: str) -> bytes:
        if (data := self._peers.client.peek(f"{self._prefix}/{key}")) is None:
            raise LinkError("Another rank has left the save.")
        return data

    def fetch(
        self,
        name: str,
        start: int,
        out: memoryview,
        is_sound: Callable[[memoryview], bool],
        nodes: Sequence[int],
    ) -> bool:
        """Fill ``out`` from one of ``nodes`` whose copy is sound, this one first.

        Returns whether it was this one. If none has a sound copy, it raises `NoCopy`.
        """
        own, reasons = self._placement.own, []
        turn = self._peers.rank % max(len(nodes), 1)  # spreads the ranks over the nodes
        for node in sorted((*nodes[turn:], *nodes[:turn]), key=lambda n: n != own):
            try:
                if node == own and self.storage.abandoned:
                    reasons.append("this node's disk does not answer")
                    continue
                if node == own:
                    self.storage.read_into(name, start, out)
                elif out:
                    self._ask(node, name, start, out)
                if is_sound(out):
                    return node == own
                raise DamagedCheckpointError(f"{name} does not match its hash")
            except TIER_ERRORS as error:
                # An error on some rank is no fault of this node.
                if self._rendezvous.has_failed:
                    raise
                reasons.append(self._note_fault(node, name, error))
                if node == own and self.storage.abandoned:  # That read may yet land.
                    break
        raise NoCopy("; ".join(reasons) or f"no node has {name}")

    def fetch_blocks(
        self,
        folder: str,
        file: ShardFile | Attachment,
        start: int,
        out: memoryview,
        block_bytes: int,
        nodes: Sequence[int],
    ) -> bool:
        def is_sound(data: memoryview) -> bool:
            found, first = hashes.block_digests(data, block_bytes), start // block_bytes
            return found == file.hashes[first : first + len(found)]

        return self.fetch(f"{folder}/{file.name}", start, out, is_sound, nodes)

    def fetch_index(self, folder: str, file: IndexFile, nodes: Sequence[int]) -> bytes:
        def is_sound(data: memoryview) -> bool:
            return hashes.digest(data) == file.hash

        out = memoryview(bytearray(file.size))
        self.fetch(f"{folder}/{file.name}", 0, out, is_sound, nodes)
        return bytes(out)

    def _note_fault(self, node: int, name: str, error: Exception) -> str:
        first = self._placement.nodes[node].ranks[0]
        reason = f"on the node of rank {first}: {str(error).rstrip('.')}"
        key = node, "" if isinstance(error, LinkError) else name
        # A replica that a kill cut short lacks files, and that is no news.
        if key not in self._warned and not isinstance(error, NoSuchFile):
            self._warned.add(key)
            logger.warning("[rank %d] In the local tier, %s.", self._peers.rank, reason)
        return reason

    # The client's side.

    def _ask(self, node: int, name: str, start: int, out: memoryview) -> None:
        links = _LINKS_TO_NODE if self._peers.size < _LARGE_JOB_RANKS else 1
        turn = node * links + next(self._turns) % links
        lane, server = self._lanes[turn % _MOST_LINKS], self._placement.server(node)
        request, reply = (name.encode(), start, len(out)), _message(None)
        with lane.lock:
            for is_last_try in False, True:
                if node in self._unreachable:
                    raise LinkError(self._unreachable[node])
                began = time.monotonic()
                try:
                    self._request(lane, server, request, [*_parts(out), reply])
                    break
                except LinkError as error:
                    # A connection that broke is worth another. A silent peer is not.
                    is_silent = time.monotonic() - began > self.storage.timeout / 2
                    if is_last_try or is_silent:
                        self._unreachable[node] = str(error)
                        raise
        if failure := _contents(reply, tuple[bool, str] | None):
            is_missing, text = failure
            raise (NoSuchFile if is_missing else StorageError)(text)

    def _request(
        self, lane: _Lane, server: int, request: _Request, answer: list[memoryview]
    ) -> None:
        link, lane.link = lane.link, None  # It is kept only if all goes well.
        if link is None or link.other != server:
            link = self._connect(server)
        try:
            link.send(_message(request))
            link.receive(answer)
        except BaseException:
            link.close()
            raise
        lane.link = link

    def _connect(self, server: int) -> Link:
        line = f"{self._peers.rank} {next(self._numbers)}"
        self._peers.client.append(
            f"{self._prefix}/callers/{server}", f"{line}\n".encode()
        )
        return self._link(server, line, self._rendezvous.check)

    def _link(self, other: int, line: str, check: Callable[[], object]) -> Link:
        name = f"{self._prefix}/link/{line}"
        return Link(self._peers, other, name, self.storage.timeout, check)

    # The server's side.

    def _listen(self) -> None:
        key, answered = f"{self._prefix}/callers/{self._peers.rank}", 0
        with suppress(RankError):  # The call itself reports a store that is gone.
            for _ in polling(self._peers.size, self._longest_pause, self._is_over):
                lines = (self._peers.client.peek(key) or b"").decode().splitlines()
                for line in lines[answered:]:
                    self._tasks.append(
                        Task("asyncckpt-serve", partial(self._serve, line))
                    )
                    self._tasks[-1].start()
                answered = len(lines)
            self._peers.client.delete(key)

    def _serve(self, line: str) -> None:
        # The link ends when its client closes it. The client reports any other error.
        with suppress(CheckpointError):
            link = self._link(int(line.split()[0]), line, self._raise_if_over)
            try:
                while True:
                    link.receive([request := _message(None)], _IDLE_SECONDS)
                    self._answer(link, *_contents(request, _Request))
            finally:
                link.close()

    def _answer(self, link: Link, name: bytes, start: int, nbytes: int) -> None:
        """Send as many bytes as were asked for, then whether they are the file's."""
        failure = None
        with self._answering, self._scratch.lend(min(_PART_BYTES, nbytes)) as memory:
            for at in range(0, nbytes, _PART_BYTES):
                data = memory[: nbytes - at]
                try:
                    if not failure:
                        self.storage.read_into(name.decode(), start + at, data)
                except TIER_ERRORS as error:
                    if self.storage.abandoned:
                        raise
                    failure = isinstance(error, NoSuchFile), str(error)[:1000]
                link.send(data)
        link.send(_message(failure))

    def _raise_if_over(self) -> None:
        if self._is_over.is_set():
            raise LinkError("The call has ended.")

    def _leave(self) -> None:
        self._is_over.set()
        for lane in self._lanes:
            if lane.link:
                lane.link.close()
        # A thread that gloo woke while Python exits would abort the process.
        deadline = time.monotonic() + _LEAVE_SECONDS
        for task in self._tasks:
            task.cancel()
            task.join(max(deadline - time.monotonic(), 0))
        with suppress(RankError):
            for key in self._posted:
                self._peers.client.delete(f"{self._prefix}/{key}")


def _parts(data: memoryview) -> list[memoryview]:
    return [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)]


def _message(contents: object) -> memoryview:
    """gloo needs to know a message's length, so all have the same."""
    return memoryview(bytearray(msgspec.json.encode(contents).ljust(_MESSAGE_BYTES)))


def _contents(message: memoryview, schema: Any) -> Any:
    return msgspec.json.decode(message, type=schema)
