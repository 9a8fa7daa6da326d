"""S3, GCS and Azure. obstore carries the shards, and each cloud's client does the rest.

The client comes from s3fs, gcsfs or adlfs, so it honours every option. It also takes
over any transfer that obstore cannot do, or has failed once.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from asyncckpt.errors import CheckpointError
from asyncckpt.storage import client as clients
from asyncckpt.storage.backend import (
    Backend,
    Content,
    Entry,
    Fault,
    no_such_file,
    short_read,
)
from asyncckpt.storage.carrier import Carrier
from asyncckpt.storage.client import Client, Refusal, each, odd_reply
from asyncckpt.storage.foreign import foreign_errors
from asyncckpt.storage.generic import warn_of_slower_path
from asyncckpt.storage.limiter import USUAL, RequestLimiter
from asyncckpt.storage.location import Location
from asyncckpt.storage.watchdog import Stalled, Watchdog

_T = TypeVar("_T")
Connect = Callable[[Location, Mapping[str, Any]], Client]


class ObjectBackend(Backend):
    interruptible = True
    copies = is_bucket = True
    delete_batch = 1000

    def __init__(
        self, root: Location, options: Mapping[str, Any], connect: Connect
    ) -> None:
        self._root, self._options, self._connect = root, options, connect
        self._client: Client | None = None
        self._lock = threading.Lock()
        self._limiter = RequestLimiter()
        self._carrier = Carrier(self._limiter)
        self.is_resolved = self._has_warned = False

    @property
    def concurrency(self) -> int:  # type: ignore[override]
        return max(self._limiter.limit, USUAL)  # The limiter holds back the others.

    def resolve(self, watchdog: Watchdog) -> Backend:
        other = self._run(lambda client: client.replacement(), watchdog)
        self.is_resolved = other is None
        return other or self

    def write(self, file: Location, data: memoryview, watchdog: Watchdog) -> None:
        async def write(client: Client) -> None:
            key, started = client.key(file), time.monotonic()
            put = self._carrier.put
            if watchdog.is_retry or not await put(client, key, data, watchdog):
                watchdog.moved()
                await client.put(key, data, watchdog)
                self._warn_if_slower()
            if len(data) <= clients.LARGEST_REQUEST:
                self._limiter.uploaded(len(data), time.monotonic() - started)

        self._transfer(write, watchdog)

    def commit(self, file: Location, data: bytes, watchdog: Watchdog) -> None:
        # Through the client, whose errors tell whether the file may have landed.
        self._run(lambda c: c.put(c.key(file), memoryview(data), watchdog), watchdog)

    def writes_in_parts(self, nbytes: int) -> bool:
        return nbytes > clients.LARGEST_REQUEST

    def abort_parts(self, file: Location, watchdog: Watchdog) -> None:
        self._run(lambda client: client.abort_parts(client.key(file)), watchdog)

    def copy(
        self, source: Location, file: Location, content: Content, watchdog: Watchdog
    ) -> None:
        # The copy is checked against memory. A condition on the source's ETag would
        # let through a source that was damaged on its way up.
        algorithm, checksum = self._run(
            lambda client: client.copy(client.key(source), client.key(file)), watchdog
        )
        if checksum is None or checksum != content.checksum(algorithm):
            with suppress(Fault):  # no index names it, so it only takes up space
                self.delete([file], watchdog)
            cause = f"the copy of {source} lacks the right {algorithm}"
            raise Fault(cause, "", outcome_unknown=True)

    def read_into(
        self, file: Location, offset: int, out: memoryview, watchdog: Watchdog
    ) -> None:
        async def read_into(client: Client) -> None:
            key, end = client.key(file), offset + len(out)
            get = self._carrier.get
            if not watchdog.is_retry and await get(client, key, offset, out, watchdog):
                return None
            try:
                async with client.get(key, (offset, end)) as reply:
                    # A store may ignore the range, and send the whole object.
                    if reply.start <= offset < end <= reply.start + (reply.length or 0):
                        await _fill(out, reply.chunks, offset - reply.start, watchdog)
                        return self._warn_if_slower()
            except Exception as error:
                if getattr(client.fault(error), "status", None) != 416:
                    await _raise_unless_absent(client, key, error)
                    raise no_such_file(file) from None
            if (size := await client.size(key)) is not None and size < end:
                raise short_read(file, end)
            raise odd_reply("it sent other bytes than those asked for")

        self._transfer(read_into, watchdog)

    def read(self, file: Location, count: int, watchdog: Watchdog) -> bytes:
        async def read(client: Client) -> bytes:
            key, data = client.key(file), bytearray()
            try:
                async with client.get(key, None) as reply:
                    async for chunk in reply.chunks:
                        watchdog.moved()
                        data += chunk[: count - len(data)]
                        if len(data) == count:
                            break
            except Exception as error:
                await _raise_unless_absent(client, key, error)
                raise no_such_file(file) from None
            # A page from a portal or a proxy must not pass for a damaged file.
            size = reply.length if reply.has_etag else None
            if size is None:
                size = await client.size(key)
            if len(data) != min(count, size or 0):
                raise odd_reply("it sent something other than the file")
            return bytes(data)

        return self._run(read, watchdog)

    def list(
        self, folder: Location, page: str | None, watchdog: Watchdog
    ) -> tuple[Sequence[Entry], str | None]:
        async def list_page(client: Client) -> tuple[Sequence[Entry], str | None]:
            prefix = (key := client.key(folder)) and key + "/"
            found, skip = await client.list(prefix, False, page), len(prefix)
            files = [Entry(key[skip:], False, n) for key, n in found.sizes.items()]
            folders = [Entry(key[skip:].rstrip("/"), True, 0) for key in found.prefixes]
            return files + folders, found.next

        return self._run(list_page, watchdog)

    def delete(self, files: Sequence[Location], watchdog: Watchdog) -> None:
        self._run(lambda c: _delete(c, [*map(c.key, files)], watchdog), watchdog)

    def remove_folder(self, folder: Location, watchdog: Watchdog) -> None:
        async def remove(client: Client) -> None:
            prefix, page, held = client.key(folder) + "/", None, []
            while True:
                found = await client.list(prefix, True, page)
                keys = [key for key in found.sizes if key.startswith(prefix)]
                await _delete(client, keys, watchdog)
                held += keys + found.prefixes
                if not (page := found.next):
                    break
            with suppress(Exception):  # It may need a permission of its own.
                await client.remove_folders(prefix, held)

        self._run(remove, watchdog)

    def close(self) -> None:
        client, self._client = self._client, None
        self._carrier.close()
        if client:
            asyncio.run_coroutine_threadsafe(client.close(), _loop())

    def _transfer(
        self, work: Callable[[Client], Awaitable[None]], watchdog: Watchdog
    ) -> None:
        async def in_turn(client: Client) -> None:
            async with self._limiter.slot(watchdog):
                await work(client)

        self._run(in_turn, watchdog)

    def _run(self, work: Callable[[Client], Awaitable[_T]], watchdog: Watchdog) -> _T:
        """Run ``work`` on fsspec's event loop. If ``watchdog`` gives up, cancel it."""

        async def run(client: Client) -> _T:
            task = asyncio.current_task()
            assert task
            watchdog.on_give_up(partial(loop.call_soon_threadsafe, task.cancel))
            try:
                return await work(client)
            except (CheckpointError, Stalled):
                raise
            except Exception as error:
                fault = client.fault(error)
            raise fault  # out here, so that the library's error is not its context

        loop = _loop()
        for is_last in (False, True):
            client = self._connected()
            try:
                return asyncio.run_coroutine_threadsafe(run(client), loop).result()
            except CancelledError:
                raise Stalled from None
            except Fault as fault:
                if isinstance(fault, Refusal) and fault.status in (429, 503):
                    self._limiter.throttled()
                if client.is_stale and client is self._client:
                    self._client = None
                if is_last or fault.retryable or not client.is_stale:
                    raise
        raise AssertionError

    def _connected(self) -> Client:
        remedy = "Check storage_options and the credentials."
        with self._lock, foreign_errors(self._options, remedy):
            client = self._client or self._connect(self._root, self._options)
            self._client = client
            return client

    def _warn_if_slower(self) -> None:
        if self._carrier.obstacle and not self._has_warned:
            self._has_warned = True
            warn_of_slower_path(self._carrier.obstacle, self._root)


async def _fill(
    out: memoryview, chunks: AsyncIterator[bytes], skip: int, watchdog: Watchdog
) -> None:
    async for chunk in chunks:
        watchdog.moved()
        part, skip = memoryview(chunk)[skip:][: len(out)], max(skip - len(chunk), 0)
        out[: len(part)] = part
        if not (out := out[len(part) :]):
            return
    raise odd_reply("it was cut short")


async def _delete(client: Client, keys: Sequence[str], watchdog: Watchdog) -> None:
    async def delete(key: str) -> None:
        try:
            await client.delete(key)
        except Exception as error:
            await _raise_unless_absent(client, key, error)
        watchdog.moved()

    # Not every store takes a batch, and a single request gives the precise error.
    if len(keys) < 2 or not await client.delete_batch(keys):
        await each(delete, keys)
    watchdog.moved()


async def _raise_unless_absent(client: Client, key: str, error: Exception) -> None:
    """Accept a 404 only if it is about the key, and not the bucket or the endpoint.

    Retention deletes a checkpoint's shards once it believes that the manifest is gone.
    """
    refusal = client.fault(error)
    if not (isinstance(refusal, Refusal) and refusal.status == 404):
        raise error
    is_proven = refusal.code in ("NoSuchKey", "BlobNotFound")
    if not is_proven and await client.size(key) is not None:
        raise odd_reply("it lists the file, and does not find it")


class _ExecutorUntilExit(ThreadPoolExecutor):
    """Still takes work while Python exits, so that a last save can look up a name."""

    def submit(self, work: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        with suppress(RuntimeError):
            return super().submit(work, *args, **kwargs)
        done: Future[Any] = Future()
        try:
            done.set_result(work(*args, **kwargs))
        except Exception as error:
            done.set_exception(error)
        return done


def _loop() -> asyncio.AbstractEventLoop:
    return _with_executor(get_loop())


@cache
def _with_executor(loop: asyncio.AbstractEventLoop) -> asyncio.AbstractEventLoop:
    loop.set_default_executor(_ExecutorUntilExit(thread_name_prefix="asyncio"))
    return loop
