"""The hash that guards every stored byte."""

from __future__ import annotations

from collections.abc import Iterable

import xxhash

ALGORITHM = "xxh3-128"

# Each call releases the GIL, and beside a busy loop waits 5 ms to get it back. There,
# 256 MiB took 1.3 s in blocks of 1 MiB and 0.35 s in blocks of 4 MiB. Larger blocks
# would make a re-cut load fetch more that it does not need.
BLOCK_BYTES = 4 << 20


def digest(data: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def digest_all(parts: Iterable[bytes | memoryview]) -> str:
    state = xxhash.xxh3_128()
    for part in parts:
        state.update(part)
    return state.hexdigest()


def block_digests(data: memoryview, block_bytes: int) -> list[str]:
    return [
        digest(data[at : at + block_bytes]) for at in range(0, len(data), block_bytes)
    ]
