"""The c10d store, with a deadline on every request."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any

import msgspec
from msgspec import Raw

from asyncckpt.distributed.calls import Verdict
from asyncckpt.errors import RankError
from asyncckpt.threads import Flag, Task

_ABSENT = b"\0"  # never a value that we store
_POLLS_A_SECOND = 4000  # of all ranks together


def polling(
    ranks: int, longest: float = 0.25, until: Flag | None = None
) -> Iterator[float]:
    """Yield the seconds waited, with pauses that grow to a sixteenth of that.

    So many ``ranks`` ask one store meanwhile, and other requests must get through.
    """
    crowd, start = min(ranks / _POLLS_A_SECOND, 1.0), time.monotonic()
    pause = until.wait if until else time.sleep
    while True:
        waited = time.monotonic() - start
        yield waited
        if pause(max(min(waited / 16, longest), crowd, 0.001)):
            return


class StoreClient:
    """Keys in the store. No call here waits for another rank.

    torch's client waits for ever on a host that is frozen or has lost its power,
    whatever its timeout. So a thread makes the requests, and the caller keeps the time.
    """

    def __init__(self, connect: Callable[[], Any], timeout: float) -> None:
        self.timeout = timeout
        self._overdue: Task | None = None
        self._requests: SimpleQueue[Task | None] = SimpleQueue()
        weakref.finalize(self, self._requests.put, None).atexit = False
        self._server = Task("asyncckpt-store", partial(_serve, self._requests))
        if not self._server.start():  # Each caller then makes its own requests.
            self._server.cancel()
        self._store = self._ask(connect)

    def put(self, key: str, value: bytes) -> None:
        self._call("set", key, value)

    def append(self, key: str, value: bytes) -> None:
        self._call("append", key, value)

    def count(self, key: str, amount: int) -> int:
        return int(self._call("add", key, amount))

    def claim(self, key: str, value: bytes) -> bytes:
        """Set the key unless it is set. Return what it holds then."""
        return bytes(self._call("compare_set", key, b"", value))

    def peek(self, key: str) -> bytes | None:
        # `get` would block if the key was deleted just after a `check`.
        value = bytes(self._call("compare_set", key, _ABSENT, b""))
        return None if value == _ABSENT else value

    def delete(self, key: str) -> None:
        self._call("delete_key", key)

    def _call(self, method: str, *args: object) -> Any:
        return self._ask(partial(getattr(self._store, method), *args))

    def _ask(self, request: Callable[[], Any]) -> Any:
        replies: list[Any] = []

        def make_request() -> None:
            try:
                replies.append(request())
            except Exception as error:
                replies.append(error)

        if not self._in_time(Task("request", make_request)):
            cause = f"no reply in {self.timeout:g} s"
        elif isinstance(replies[0], RuntimeError):
            cause = str(replies.pop()).partition("\n")[0]
        elif isinstance(replies[0], Exception):
            raise replies.pop()
        else:
            return replies[0]
        raise RankError(
            f"The job's c10d store does not answer ({cause}). Rank 0 or the launcher, "
            "which hosts it, has probably ended or frozen: see its log."
        )

    def _in_time(self, request: Task) -> bool:
        if self._server.is_over:
            request.run_here()
            return True
        if self._overdue and not self._overdue.is_over:  # no use queueing behind it
            return False
        self._requests.put(request)
        # Wait in parts, so that a suspension of the whole job uses up only one of them.
        for _ in range(8):
            if request.join(self.timeout / 8):
                return True
        self._overdue = request
        return False


def _serve(requests: SimpleQueue[Task | None]) -> None:
    while request := requests.get():
        request.run_here()


_ENTRY = msgspec.json.Decoder(tuple[int, Raw])
_VERDICT = msgspec.json.Decoder(Verdict)


class RoundKeys:
    """The store's keys for one rendezvous. No method waits for another rank."""

    def __init__(self, client: StoreClient, rank: int, size: int, token: str) -> None:
        self._client, self._rank, self._size = client, rank, size
        self.token = token
        self.round = 0

    def submit(self, payload: Any) -> None:
        line = msgspec.json.encode((self._rank, payload)) + b"\n"
        self._client.append(self._key("in"), line)
        self._client.count(self._key("count"), 1)

    def absent(self) -> list[int]:
        return sorted(set(range(self._size)) - self._entries().keys())

    def all_payloads(self, schema: Any) -> list[Any]:
        """Return the payloads by rank, or none until every rank has submitted."""
        size = self._size
        if self._client.count(self._key("count"), 0) < size:
            return []
        entries = self._entries()
        if len(entries) < size:  # A process of an earlier run has been counted twice.
            return []
        return [msgspec.json.decode(entries[rank], type=schema) for rank in range(size)]

    def verdict(self) -> Verdict | None:
        data = self._client.peek(self._key("verdict"))
        return _VERDICT.decode(data) if data else None

    def give(self, verdict: Verdict) -> Verdict:
        """Return the verdict that stands: this one, unless another came first."""
        data = self._client.claim(self._key("verdict"), msgspec.json.encode(verdict))
        return _VERDICT.decode(data)

    def beat(self) -> None:
        self._client.count(f"{self.token}/beat", 1)

    def count_blocked(self, change: int) -> None:
        self._client.count(f"{self.token}/blocked", change)

    def is_any_blocked(self) -> bool:
        return int(self._client.peek(f"{self.token}/blocked") or 0) > 0

    def pulse(self) -> object:
        """A value that changes whenever any rank shows a sign of life."""
        keys = f"{self.token}/beat", self._key("count")
        return [self._client.peek(key) for key in keys]

    def leave(self, present: int) -> None:
        """The last of the ``present`` ranks to leave deletes every key."""
        if self._client.count(f"{self.token}/left", 1) == present:
            for number in range(self.round + 1):
                for name in ("in", "count", "verdict"):
                    self._client.delete(f"{self.token}/{number}/{name}")
            for name in ("beat", "blocked", "left"):
                self._client.delete(f"{self.token}/{name}")

    def have_all_left(self) -> bool:
        """Whether every rank has left. Call it only after ``leave``."""
        return not self._client.peek(f"{self.token}/left")

    def _key(self, name: str) -> str:
        return f"{self.token}/{self.round}/{name}"

    def _entries(self) -> dict[int, Raw]:
        return dict(_ENTRY.decode_lines(self._client.peek(self._key("in")) or b""))
