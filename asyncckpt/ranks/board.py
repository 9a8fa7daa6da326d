"""The c10d store, with a deadline on every request."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from asyncckpt.errors import RankError

_ABSENT = b"\0"  # no value of ours
_Request = tuple[Callable[[], Any], Future[Any]]


class Board:
    """Keys in the store. No call here waits for another rank.

    torch's client waits for ever on a host that is frozen or has lost its power,
    whatever its timeout. So a thread makes the requests, and the caller keeps the time.
    """

    def __init__(self, connect: Callable[[], Any], timeout: float) -> None:
        self.timeout = timeout
        self._overdue: Future[Any] | None = None
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=_serve, args=(self._requests,), name="asyncckpt-store", daemon=True
        )
        with suppress(RuntimeError):  # no thread to be had while Python exits
            self._thread.start()
        weakref.finalize(self, self._requests.put, None).atexit = False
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
        try:
            return self._in_time(request) if self._thread.is_alive() else request()
        except TimeoutError:
            cause = f"no reply in {self.timeout:g} s"
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
        raise RankError(
            f"The job's c10d store does not answer ({cause}). Rank 0 or the launcher, "
            "which hosts it, has probably ended or frozen: see its log."
        )

    def _in_time(self, request: Callable[[], Any]) -> Any:
        if self._overdue and not self._overdue.done():  # no use queueing behind it
            raise TimeoutError
        reply: Future[Any] = Future()
        self._requests.put((request, reply))
        # In parts, so that a suspension of the whole job uses up only one of them.
        for _ in range(8):
            with suppress(TimeoutError):
                return reply.result(self.timeout / 8)
        self._overdue = reply
        raise TimeoutError


def _serve(requests: SimpleQueue[_Request | None]) -> None:
    while item := requests.get():
        request, reply = item
        try:
            reply.set_result(request())
        except Exception as error:
            reply.set_exception(error)
        del item, request, reply  # the first request holds the job's own store
