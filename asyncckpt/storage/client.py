"""What asyncckpt needs of a cloud's own client, which its fsspec filesystem sets up."""

from __future__ import annotations

import asyncio
import re
import ssl
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from aiohttp import ClientConnectorError, ClientHttpProxyError, ConnectionTimeoutError

from asyncckpt.storage.backend import Backend, Fault
from asyncckpt.storage.foreign import chain_of, is_retryable, redacted, secrets_in
from asyncckpt.storage.location import Location
from asyncckpt.storage.watchdog import Watchdog

Transfer = Literal["get", "put", "parts"]
CONNECT_SECONDS = 10
LARGEST_REQUEST = 256 << 20  # Larger files go up in parts. Shards never do.
PART_BYTES = 32 << 20
# Each reply lands in memory of its own, and a larger one would land in fresh pages.
# Streaming a larger one in chunks takes half as much CPU time again.
RANGE_BYTES = 8 << 20
_MOST_PARTS = 10_000
_REQUESTS = 16
# An instance that nobody else uses or changes, on fsspec's own event loop.
PRIVATE = {"skip_instance_cache": True, "asynchronous": False, "loop": None}
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class Page(NamedTuple):
    """One page of a listing, by whole keys."""

    sizes: dict[str, int]
    prefixes: list[str]
    next: str | None


class Download(NamedTuple):
    """A reply with ``length`` bytes of an object, from byte ``start`` on."""

    start: int
    length: int | None
    has_etag: bool
    chunks: AsyncIterator[bytes]


class ObstoreSetup(NamedTuple):
    """The arguments for one of obstore's stores."""

    cls: str
    bucket: str
    config: dict[str, Any]
    client_options: dict[str, Any]
    credential: dict[str, Any] | None


class NotExpressible(Exception):
    """obstore has no equivalent of the setting that the text names."""


class Refusal(Fault):
    """An error status from the store. ``reason`` is in the store's own words."""

    def __init__(self, status: int, reason: str, code: str = "") -> None:
        # 499 is a front end that lost its client. It and a 5xx may hide a success.
        unknown = status == 499 or (status >= 500 and status not in (501, 507))
        retryable = unknown or status in (408, 429)
        if status in (401, 403):
            remedy = "Check the credentials, and what they may do in this bucket."
        elif status == 404:
            remedy = "Check the bucket's name and the endpoint, or create the bucket."
        elif status == 507:
            remedy = "The store is full: free some space, or set keep_last."
        elif retryable:
            remedy = "The store is overloaded or down: try later, or raise timeout."
        else:
            remedy = (
                "Check the bucket's name, the endpoint, the region and storage_options."
            )
        cause = f"the store answered {status} {reason}"
        super().__init__(cause, remedy, retryable=retryable, outcome_unknown=unknown)
        self.status, self.code = status, code


def odd_reply(how: str) -> Fault:
    return Fault(
        f"the store's reply makes no sense: {how}",
        "Check the endpoint and any proxy.",
        retryable=True,
        outcome_unknown=True,
        unreached=True,
    )


class Client(ABC):
    """One bucket. Creating one looks up credentials, which may block.

    Each method makes one attempt: the library's own retries are off, since they hide
    whether a request may have taken effect.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.secrets = set(secrets_in(options))
        self.is_stale = False  # set when a new client might find better credentials

    @abstractmethod
    def key(self, place: Location) -> str: ...

    @abstractmethod
    async def obstore_setup(self, transfer: Transfer) -> ObstoreSetup:
        """Return this client's endpoint, settings and current credentials."""

    @abstractmethod
    async def put(self, key: str, data: memoryview, watchdog: Watchdog) -> None:
        """Store an object of any size, and report progress to ``watchdog``."""

    @abstractmethod
    async def abort_parts(self, key: str) -> None:
        """Drop the parts of unfinished uploads to ``key``."""

    @abstractmethod
    async def copy(self, source: str, key: str) -> tuple[str, str | None]:
        """Copy an object. Return an algorithm, and the copy's checksum if known."""

    @abstractmethod
    def get(
        self, key: str, span: tuple[int, int] | None
    ) -> AbstractAsyncContextManager[Download]: ...

    @abstractmethod
    async def list(self, prefix: str, deep: bool, page: str | None) -> Page: ...

    @abstractmethod
    async def delete(self, key: str) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def refusal(self, error: Exception) -> Fault | None:
        """Translate the library's error, if it holds an answer of the store."""

    async def replacement(self) -> Backend | None:
        """Return the back end to use instead, if this bucket needs another."""
        return None

    async def delete_batch(self, keys: Sequence[str]) -> bool:
        """Delete many objects in one request. Return whether that worked for all."""
        return False

    async def remove_folders(self, prefix: str, keys: Sequence[str]) -> None:  # noqa: B027
        """Remove the empty folders that held ``keys``, where folders are real."""

    async def size(self, key: str) -> int | None:
        """Ask by a listing, which fails for a missing bucket and a foreign server."""
        page = await self.list(key, False, None)
        while page.next and not (page.sizes or page.prefixes):  # A page may be empty.
            page = await self.list(key, False, page.next)
        return page.sizes.get(key)  # If it exists, it sorts first.

    def fault(self, error: Exception) -> Fault:
        """Translate any error of this client into one without credentials."""
        fault = error if isinstance(error, Fault) else self.refusal(error)
        if fault is None:
            fault = _network_fault(error)
        fault.args = (redacted(str(fault), self.secrets),)
        return fault


def part_bytes(size: int) -> int:
    return max(PART_BYTES, -(-size // _MOST_PARTS))


def range_header(span: tuple[int, int] | None) -> str | None:
    return f"bytes={span[0]}-{span[1] - 1}" if span else None


def range_start(content_range: str | None) -> int:
    found = re.match(r"bytes (\d+)-", content_range or "")
    return int(found[1]) if found else 0


def folders_above(prefix: str, keys: Sequence[str]) -> list[str]:
    """Return ``prefix`` and the folders in it that hold ``keys``, deepest first."""
    ends = (
        (key, at.start()) for key in (prefix, *keys) for at in re.finditer("/", key)
    )
    return sorted(
        {key[:end] for key, end in ends if end >= len(prefix) - 1}, reverse=True
    )


async def each(
    function: Callable[[_Item], Awaitable[_Result]], items: Sequence[_Item]
) -> list[_Result]:
    """Run a few requests at a time. After an error, none is left running."""
    slots = asyncio.Semaphore(_REQUESTS)

    async def one(item: _Item) -> _Result:
        async with slots:
            return await function(item)

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one(item)) for item in items]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


def send_only_once(session: Any) -> None:
    """Stop an aiohttp session from repeating a request, or following a redirect.

    A PUT whose connection broke may still land, and a refusal of a second one would
    hide that. A redirect may lead to a login page, whose 200 would pass for success.
    """
    session._retry_connection = False
    session.request = partial(type(session).request, session, allow_redirects=False)


def asks_for_checksum(error: Exception) -> bool:
    """Whether it is how a bucket with Object Lock refuses an upload without one."""
    return bool(re.search("Content-?MD5", str(error), re.IGNORECASE))


def _network_fault(error: Exception) -> Fault:
    for cause in chain_of(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return Fault(
                "the store's certificate is not trusted: "
                f"{getattr(cause, 'verify_message', cause)}",
                "Name its authority in AWS_CA_BUNDLE (S3) or SSL_CERT_FILE (others).",
            )
        if getattr(cause, "reason", None) == "WRONG_VERSION_NUMBER":
            return Fault("the store does not speak TLS", "Give its address as http://.")
        if isinstance(cause, ClientHttpProxyError) and cause.status == 407:
            return Fault("the proxy answered 407", "Check the proxy's credentials.")
    for cause in chain_of(error):
        if isinstance(cause, ClientConnectorError):
            text = f"{cause.host}:{cause.port} cannot be reached: {cause.strerror}"
        elif isinstance(cause, ClientHttpProxyError | ConnectionTimeoutError):
            text = f"the store cannot be reached: {cause}"
        else:
            continue
        remedy = "Check the endpoint, the network and any proxy."
        return Fault(text, remedy, retryable=True, unreached=True)
    retryable = is_retryable(error)
    return Fault(
        f"{type(error).__name__}: {error}",
        "Check storage_options, the credentials and the network.",
        retryable=retryable,
        outcome_unknown=retryable,
    )
