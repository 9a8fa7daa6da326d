"""The limits on what a reader accepts. A save that would exceed them is refused.

Later versions must keep the limits on JSON, or this one would call their files damaged.
"""

from __future__ import annotations

import re

MAX_JSON_BYTES = 256 << 20  # a manifest takes about 200 for each tensor
# Parsed, three bytes of JSON can take sixty of memory. So size alone is no limit.
MAX_JSON_ITEMS = 1 << 24
MAX_JSON_CONTAINERS = 1 << 22
MAX_METADATA_BYTES = 4 << 20  # it travels through the c10d store, which takes 8 MiB
MAX_DEPTH = 100
MAX_RANKS = 1 << 16
MAX_GROUPS = 64  # of all ranks; smaller ones are limited by the size of the JSON
MAX_DIMS = 32
MAX_FILE_BYTES = 1 << 30
MAX_INT = (1 << 63) - 1

_CHUNK_BYTES = 1 << 20
_UNCOUNTED = bytes(set(range(256)) - set(b'"[{,'))
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')


def exceeded(nbytes: int, containers: int, items: int) -> str | None:
    """Name the limit that JSON of this extent is over, if any."""
    if nbytes > MAX_JSON_BYTES:
        return f"the limit of {MAX_JSON_BYTES >> 20} MiB"
    if containers > MAX_JSON_CONTAINERS:
        return f"the limit of {MAX_JSON_CONTAINERS:,} lists and dicts"
    if items > MAX_JSON_ITEMS:
        return f"the limit of {MAX_JSON_ITEMS:,} items"
    return None


def excess(data: bytes) -> str | None:
    """The limit that this JSON is over, if any. It is found without parsing."""
    if not MAX_JSON_CONTAINERS < len(data) <= MAX_JSON_BYTES:
        return exceeded(len(data), 0, 0)
    # The first count is quick, and too high if strings hold brackets or commas.
    return exceeded(0, *_count(data)) and exceeded(0, *_count_outside_strings(data))


def escape_for_old_readers(data: bytes) -> bytes:
    """Return equal JSON that 0.1.0 does not take for too many lists or items.

    That version also counts the brackets and commas inside strings, so these become
    escapes. JSON that needs none, or would grow too large, is returned as it is.
    """
    if len(data) <= MAX_JSON_CONTAINERS or not exceeded(0, *(counts := _count(data))):
        return data
    containers, items = _count_outside_strings(data)
    growth = 5 * (sum(counts) - containers - items)
    if exceeded(len(data) + growth, containers, items):
        return data
    return _STRING.sub(_escaped, data)


def _escaped(string: re.Match[bytes]) -> bytes:
    text = string[0].replace(b"[", rb"\u005b").replace(b"{", rb"\u007b")
    return text.replace(b",", rb"\u002c")


def _count(data: bytes) -> tuple[int, int]:
    """Count opening brackets, and commas."""
    return data.count(b"[") + data.count(b"{"), data.count(b",")


def _count_outside_strings(data: bytes) -> tuple[int, int]:
    """Count as ``_count`` does, in linear time and little memory for any input.

    Past a mistake in the JSON the count may be wrong, but a parser stops there.
    """
    containers = items = in_string = 0
    backslash = b""  # that ended the chunk before, and escapes this one's first byte
    for at in range(0, len(data), _CHUNK_BYTES):
        chunk = (backslash + data[at : at + _CHUNK_BYTES]).replace(b"\\\\", b"")
        backslash = b"\\" if chunk.endswith(b"\\") else b""
        marks = chunk.replace(b'\\"', b"").translate(None, _UNCOUNTED)
        parts = marks.replace(b'""', b"").split(b'"')  # outside and inside in turn
        opened, commas = _count(b"".join(parts[in_string::2]))
        containers, items = containers + opened, items + commas
        in_string = (in_string + len(parts) - 1) % 2
    return containers, items
