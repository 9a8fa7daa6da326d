"""How many transfers to one bucket run at once, and how long one should take."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from asyncckpt.storage.watchdog import Watchdog

_FEWEST, USUAL, _MOST = 4, 16, 64
# In bytes a second for one request, which S3 limits to about 85 MB.
_ASSUMED_RATE, _LINK_IS_FULL, _LINK_HAS_ROOM = 4e6, 20e6, 50e6
_TIMED_BYTES = 8 << 20  # For less, the round trip hides the rate.
_POLL_SECONDS = 0.02


class RequestLimiter:
    """Halves its limit when the store throttles, and raises it by one on success."""

    def __init__(self) -> None:
        self.limit = USUAL
        self._running = 0
        self._rate = float("inf")  # of the latest upload

    @asynccontextmanager
    async def slot(self, watchdog: Watchdog) -> AsyncIterator[None]:
        """Wait for a turn. The transfers that are running have their own deadlines."""
        while self._running >= self.limit:
            await asyncio.sleep(_POLL_SECONDS)
            watchdog.queued()
        self._running += 1
        try:
            yield
            self.limit += self.limit < USUAL
        finally:
            self._running -= 1

    def seconds_for(self, nbytes: int) -> float:
        """Return a generous time for a transfer."""
        return nbytes / min(self._rate / 2, _ASSUMED_RATE)

    def would_outlast(self, nbytes: int, seconds: float) -> bool:
        """Whether the latest upload was so slow that this one might."""
        return nbytes > seconds * self._rate / 2

    def uploaded(self, nbytes: int, seconds: float) -> None:
        if nbytes >= _TIMED_BYTES:
            self._rate = nbytes / seconds
            if self._rate > _LINK_HAS_ROOM and USUAL <= self.limit < _MOST:
                self.limit += 1
            elif self._rate < _LINK_IS_FULL and self.limit > USUAL:
                self.limit -= 1

    def throttled(self) -> None:
        self.limit = max(self.limit // 2, _FEWEST)
