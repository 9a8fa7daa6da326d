"""How a rank calls another for a file's bytes, and what passes between them.

The caller posts a line in the c10d store. Both then open a `Link` that is named by it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from asyncckpt.distributed.link import Link
from asyncckpt.distributed.peers import Peers
from asyncckpt.storage import Storage

# Each part costs a few turns of the GIL, and the server holds one for each answer.
PART_BYTES = 16 << 20
_MESSAGE_BYTES = 8192
# A file's name, where to start, and how many bytes.
FileRequest = tuple[bytes, int, int]


@dataclass(frozen=True)
class Endpoint:
    """One rank in one exchange, whose keys in the c10d store begin with ``prefix``."""

    peers: Peers
    prefix: str
    storage: Storage  # its node's folder

    def callers_key(self, server: int) -> str:
        return f"{self.prefix}/callers/{server}"

    def link(self, other: int, line: str, check: Callable[[], object]) -> Link:
        name = f"{self.prefix}/link/{line}"
        return Link(self.peers, other, name, self.storage.timeout, check)


def parts(data: memoryview) -> list[memoryview]:
    return [data[at : at + PART_BYTES] for at in range(0, len(data), PART_BYTES)]


def message(value: object) -> memoryview:
    """gloo needs to know a message's length, so all have the same."""
    return memoryview(bytearray(msgspec.json.encode(value).ljust(_MESSAGE_BYTES)))


def contents(data: memoryview, schema: Any) -> Any:
    return msgspec.json.decode(data, type=schema)
