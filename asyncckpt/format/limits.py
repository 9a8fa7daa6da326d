"""What a reader takes at most. A writer that would go beyond is refused too.

Later versions keep the limits on JSON, or this one would take their files for damaged.
"""

from __future__ import annotations

MAX_JSON_BYTES = 256 << 20  # a manifest takes about 200 for each tensor
# Parsed, three bytes of JSON can take sixty of memory. So size alone is no limit.
MAX_JSON_ITEMS = 1 << 24
MAX_JSON_CONTAINERS = 1 << 22
MAX_METADATA_BYTES = 4 << 20  # it travels through the c10d store, which takes 8 MiB
MAX_DEPTH = 100
MAX_RANKS = 1 << 16
MAX_GROUPS = 64
MAX_DIMS = 32
MAX_FILE_BYTES = 1 << 30
MAX_INT = (1 << 63) - 1


def excess(data: bytes) -> str | None:
    """The limit that this JSON is over, if any. It is found without parsing."""
    if len(data) > MAX_JSON_BYTES:
        return f"the limit of {MAX_JSON_BYTES >> 20} MiB"
    if len(data) > MAX_JSON_CONTAINERS:
        if data.count(b"[") + data.count(b"{") > MAX_JSON_CONTAINERS:
            return f"the limit of {MAX_JSON_CONTAINERS:,} lists and dicts"
        if data.count(b",") > MAX_JSON_ITEMS:
            return f"the limit of {MAX_JSON_ITEMS:,} items"
    return None
