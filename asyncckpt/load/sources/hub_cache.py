"""The Hub's local cache, in which a snapshot's files are links to the model's blobs.

These are the only links that are followed: they stay inside that model's own folder.
"""

from __future__ import annotations

import os
import re
import stat
from contextlib import suppress

from asyncckpt.storage import Entry, Location

_SNAPSHOT = re.compile(
    r"(.*/models--[^/]+)/(snapshots/[0-9a-f]{40}(?:/.*)?)", re.DOTALL
)


def split_snapshot(location: Location) -> tuple[Location, str] | None:
    """Return the model's folder and the path in it, if this lies in a snapshot."""
    match = _SNAPSHOT.fullmatch(location.path) if location.is_local else None
    return (Location(location.protocol, match[1]), match[2]) if match else None


def link_target(root: Location, name: str) -> Entry | None:
    """Return the blob, named from ``root`` on, that a link in a snapshot leads to."""
    if split_snapshot(root / name) != (root, name):
        return None
    folder, blob = os.path.split(target := os.path.realpath((root / name).path))
    with suppress(OSError):
        status = os.lstat(target)
        if folder == (root / "blobs").path and stat.S_ISREG(status.st_mode):
            return Entry(f"blobs/{blob}", False, status.st_size)
    return None
