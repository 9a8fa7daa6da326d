"""Lets the ranks read each other's folders, for the length of one save or load.

Each rank runs a `FileServer`, and opens links to the others as it needs them. No link
outlives the call, and none that has failed is used again.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from asyncckpt.distributed import Rendezvous
from asyncckpt.distributed.link import Link, LinkError
from asyncckpt.errors import (
    DamagedCheckpointError,
    RankError,
    StorageError,
)
from asyncckpt.format import hashes
from asyncckpt.format.manifest import Attachment, IndexFile, ShardFile
from asyncckpt.interrupts import Mutex, always
from asyncckpt.log import logger
from asyncckpt.staging.spare import SpareBuffers
from asyncckpt.storage import NoSuchFile, Storage
from asyncckpt.tier.errors import TIER_ERRORS, NoCopy
from asyncckpt.tier.placement import Placement
from asyncckpt.tier.server import FileServer
from asyncckpt.tier.wire import Endpoint, FileRequest, contents, message, parts

# A second link keeps a node busy. In a large job its ranks have clients enough.
_MOST_LINKS, _LINKS_TO_NODE, _LARGE_JOB_RANKS = 8, 2, 64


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
        self.storage, self._placement = storage, placement
        self._endpoint = Endpoint(self._peers, self._prefix, storage)
        self._server = FileServer(self._endpoint, scratch, 1.0 if is_drain else 0.02)
        self._lanes = [_Lane() for _ in range(_MOST_LINKS)]
        self._turns, self._numbers = itertools.count(), itertools.count()
        self._unreachable: dict[int, str] = {}  # the reason, by node
        self._warned: set[tuple[int, str]] = set()
        self._posted: list[str] = []
        self._if_interrupted = always(self._leave)

    def __enter__(self) -> Self:
        self._if_interrupted.__enter__()
        if len(self._placement.nodes) > 1:
            self._server.start()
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

    def _ask(self, node: int, name: str, start: int, out: memoryview) -> None:
        links = _LINKS_TO_NODE if self._peers.size < _LARGE_JOB_RANKS else 1
        turn = node * links + next(self._turns) % links
        lane, server = self._lanes[turn % _MOST_LINKS], self._placement.server(node)
        request, reply = (name.encode(), start, len(out)), message(None)
        with lane.lock:
            for is_last_try in False, True:
                if node in self._unreachable:
                    raise LinkError(self._unreachable[node])
                began = time.monotonic()
                try:
                    self._request(lane, server, request, [*parts(out), reply])
                    break
                except LinkError as error:
                    # A connection that broke is worth another. A silent peer is not.
                    is_silent = time.monotonic() - began > self.storage.timeout / 2
                    if is_last_try or is_silent:
                        self._unreachable[node] = str(error)
                        raise
        if failure := contents(reply, tuple[bool, str] | None):
            is_missing, text = failure
            raise (NoSuchFile if is_missing else StorageError)(text)

    def _request(
        self, lane: _Lane, server: int, request: FileRequest, answer: list[memoryview]
    ) -> None:
        link, lane.link = lane.link, None  # It is kept only if all goes well.
        if link is None or link.other != server:
            link = self._connect(server)
        try:
            link.send(message(request))
            link.receive(answer)
        except BaseException:
            link.close()
            raise
        lane.link = link

    def _connect(self, server: int) -> Link:
        line = f"{self._peers.rank} {next(self._numbers)}"
        self._peers.client.append(
            self._endpoint.callers_key(server), f"{line}\n".encode()
        )
        return self._endpoint.link(server, line, self._rendezvous.check)

    def _leave(self) -> None:
        self._server.stop()
        for lane in self._lanes:
            if lane.link:
                lane.link.close()
        self._server.join()
        with suppress(RankError):
            for key in self._posted:
                self._peers.client.delete(f"{self._prefix}/{key}")
