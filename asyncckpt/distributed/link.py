"""A gloo connection between two ranks, on a group that training never uses.

Any thread may open one, with no call on the training thread. A wait that times out
closes the pair for good, so a link that has failed is dropped, and never used again.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store

from asyncckpt.distributed.peers import Peers
from asyncckpt.distributed.store import polling
from asyncckpt.errors import RankError, StorageError


class LinkError(StorageError):
    """The other rank cannot be reached, or has fallen silent."""


class Link:
    """One end. Both give the same ``name``, which no other link has.

    ``check`` is called while the other end has not come, and may raise to give up.
    """

    def __init__(
        self,
        peers: Peers,
        other: int,
        name: str,
        timeout: float,
        check: Callable[[], object],
    ) -> None:
        self.other, self._timeout = other, timeout
        self._side = int(peers.rank < other)  # the other end's rank in the group
        self._group: Any = None
        # The group refers only to the store's C++ half.
        self._addresses = addresses = _Addresses(peers, name, timeout, check)
        try:
            with self._failing():
                # gloo waits five times its timeout for the other end to connect.
                self._group = ProcessGroupGloo(
                    addresses, 1 - self._side, 2, timedelta(seconds=timeout / 5)
                )
        finally:
            addresses.clear(with_own=self._group is None)

    def send(self, data: memoryview) -> None:
        with self._failing():
            self._await([self._group.send([_tensor(data)], self._side, 0)])

    def receive(self, parts: Iterable[memoryview], timeout: float = 0.0) -> None:
        """Fill each part with what one `send` of that length sent."""
        with self._failing():
            receive = self._group.recv
            self._await([receive([_tensor(p)], self._side, 0) for p in parts], timeout)

    def close(self) -> None:
        """The other end's wait then fails at once."""
        self._group = None

    def _await(self, works: list[Any], timeout: float = 0.0) -> None:
        try:
            while works:
                works[0].wait(timedelta(seconds=timeout or self._timeout))
                del works[0]
        finally:  # One that a traceback kept would hold the connection open.
            works.clear()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = str(error).partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
            raise LinkError(
                f"The gloo connection to rank {self.other} failed ({cause}). If that "
                "rank is alive, set GLOO_SOCKET_IFNAME to the nodes' network."
            ) from None


class _Addresses(Store):
    """Where gloo exchanges addresses. torch's store would block with no deadline."""

    def __init__(
        self, peers: Peers, name: str, timeout: float, check: Callable[[], object]
    ) -> None:
        super().__init__()
        self._peers, self._name, self._check = peers, name, check
        self._deadline = time.monotonic() + timeout
        self._own: dict[str, bytes] = {}
        self._theirs: dict[str, bytes] = {}

    def set(self, key: str, value: Any) -> None:
        self._own[key] = bytes(value)
        self._peers.client.put(f"{self._name}/{key}", self._own[key])

    def get(self, key: str) -> bytes:
        for _ in polling(self._peers.size):
            if value := self._own.get(key) or self._theirs.get(key):
                return value
            if value := self._peers.client.peek(f"{self._name}/{key}"):
                return self._theirs.setdefault(key, value)
            self._check()
            if time.monotonic() > self._deadline:
                break
        raise RuntimeError("it did not answer")

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)

    def clear(self, *, with_own: bool) -> None:
        """Each end deletes the keys that it has read, which the other cannot know."""
        with suppress(RankError):
            for key in (*self._theirs, *(self._own if with_own else ())):
                self._peers.client.delete(f"{self._name}/{key}")


def _tensor(data: memoryview) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)
