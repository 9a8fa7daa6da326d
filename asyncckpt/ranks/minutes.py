"""The keys of one meeting in the store."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec import Raw

from asyncckpt.ranks.calls import Verdict
from asyncckpt.ranks.peers import Peers

_ENTRY = msgspec.json.Decoder(tuple[int, Raw])
_VERDICT = msgspec.json.Decoder(Verdict)


class Minutes:
    """Every key begins with ``token``. No method waits for another rank."""

    def __init__(self, peers: Peers, token: str) -> None:
        self._peers, self._board = peers, peers.board
        self.token = token
        self.round = 0

    def hand_in(self, payload: Any) -> None:
        line = msgspec.json.encode((self._peers.rank, payload)) + b"\n"
        self._board.append(self._key("in"), line)
        self._board.count(self._key("count"), 1)

    def absent(self) -> list[int]:
        return sorted(set(range(self._peers.size)) - self._entries().keys())

    def all_payloads(self, schema: Any) -> list[Any]:
        """By rank, or empty until every rank has handed in."""
        size = self._peers.size
        if self._board.count(self._key("count"), 0) < size:
            return []
        entries = self._entries()
        if len(entries) < size:  # a leftover process took another's place in the count
            return []
        return [msgspec.json.decode(entries[rank], type=schema) for rank in range(size)]

    def verdict(self) -> Verdict | None:
        data = self._board.peek(self._key("verdict"))
        return _VERDICT.decode(data) if data else None

    def give(self, verdict: Verdict) -> Verdict:
        """Return the verdict that stands: this one, unless another came first."""
        data = self._board.claim(self._key("verdict"), msgspec.json.encode(verdict))
        return _VERDICT.decode(data)

    def beat(self) -> None:
        self._board.count(f"{self.token}/beat", 1)

    def pulse(self) -> object:
        """A value that changes whenever any rank shows a sign of life."""
        keys = f"{self.token}/beat", self._key("count")
        return [self._board.peek(key) for key in keys]

    def leave(self, present: int) -> None:
        """The last of the ``present`` ranks to leave deletes every key."""
        if self._board.count(f"{self.token}/left", 1) == present:
            for number in range(self.round + 1):
                for name in ("in", "count", "verdict"):
                    self._board.delete(f"{self.token}/{number}/{name}")
            self._board.delete(f"{self.token}/beat")
            self._board.delete(f"{self.token}/left")

    def have_all_left(self) -> bool:
        """Ask it only after ``leave``."""
        return not self._board.peek(f"{self.token}/left")

    def _key(self, name: str) -> str:
        return f"{self.token}/{self.round}/{name}"

    def _entries(self) -> dict[int, Raw]:
        return dict(_ENTRY.decode_lines(self._board.peek(self._key("in")) or b""))
