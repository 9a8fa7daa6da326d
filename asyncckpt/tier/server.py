"""Answers other ranks' requests for this node's files, with a thread for each link."""

from __future__ import annotations

import threading
import time
from contextlib import suppress
from functools import partial

from asyncckpt.distributed.link import Link, LinkError
from asyncckpt.distributed.store import polling
from asyncckpt.errors import CheckpointError, RankError
from asyncckpt.staging.spare import SpareBuffers
from asyncckpt.storage import NoSuchFile
from asyncckpt.threads import Flag, Task
from asyncckpt.tier.errors import TIER_ERRORS
from asyncckpt.tier.wire import PART_BYTES, Endpoint, FileRequest, contents, message

_MOST_ANSWERS = 4
_IDLE_SECONDS = 86400.0  # A link ends when its client closes it, or dies.
_JOIN_SECONDS = 5.0


class FileServer:
    """It looks for new callers at least every ``longest_pause`` seconds."""

    def __init__(
        self, endpoint: Endpoint, scratch: SpareBuffers, longest_pause: float
    ) -> None:
        self._endpoint, self._peers = endpoint, endpoint.peers
        self._storage, self._scratch = endpoint.storage, scratch
        self._longest_pause = longest_pause
        self._is_over, self._answering = Flag(), threading.Semaphore(_MOST_ANSWERS)
        self._tasks = [Task("asyncckpt-listen", self._listen)]

    def start(self) -> None:
        self._tasks[0].start()

    def stop(self) -> None:
        """Take no more callers."""
        self._is_over.set()

    def join(self) -> None:
        """A thread that gloo woke while Python exits would abort the process."""
        deadline = time.monotonic() + _JOIN_SECONDS
        for task in self._tasks:
            task.cancel()
            task.join(max(deadline - time.monotonic(), 0))

    def _listen(self) -> None:
        key, answered = self._endpoint.callers_key(self._peers.rank), 0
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
            link = self._endpoint.link(int(line.split()[0]), line, self._raise_if_over)
            try:
                while True:
                    link.receive([request := message(None)], _IDLE_SECONDS)
                    self._answer(link, *contents(request, FileRequest))
            finally:
                link.close()

    def _answer(self, link: Link, name: bytes, start: int, nbytes: int) -> None:
        """Send as many bytes as were asked for, then whether they are the file's."""
        failure = None
        with self._answering, self._scratch.lend(min(PART_BYTES, nbytes)) as memory:
            for at in range(0, nbytes, PART_BYTES):
                data = memory[: nbytes - at]
                try:
                    if not failure:
                        self._storage.read_into(name.decode(), start + at, data)
                except TIER_ERRORS as error:
                    if self._storage.abandoned:
                        raise
                    failure = isinstance(error, NoSuchFile), str(error)[:1000]
                link.send(data)
        link.send(message(failure))

    def _raise_if_over(self) -> None:
        if self._is_over.is_set():
            raise LinkError("The call has ended.")
