"""Checks zip members against their CRCs, even if several ranks each read a part.

The CRC of a whole follows from those of its blocks. So a rank keeps the CRC of each
block that it reads, and reports those of the members that it could not complete.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable

from msgspec import Struct
from zlib_ng.zlib_ng import crc32, crc32_combine

from asyncckpt.errors import DamagedCheckpointError, format_truncated
from asyncckpt.load.sources.files import Blob

# A re-cut load reads whole blocks, and reports four bytes for each.
BLOCK_BYTES = 1 << 20


class _Member(Struct, array_like=True):
    file: str
    at: int
    size: int
    crc: int
    blocks: dict[int, int]  # the CRC of each block that was read, by its number

    @property
    def is_complete(self) -> bool:
        return len(self.blocks) == -(-self.size // BLOCK_BYTES)

    def add(self, blocks: dict[int, int]) -> None:
        """Take these blocks, unless they prove damage."""
        known = self.blocks
        if any(known.get(number, crc) != crc for number, crc in blocks.items()):
            raise DamagedCheckpointError(f"{self.file} changed while it was read")
        if blocks.keys() <= known.keys():
            return
        known.update(blocks)
        if self.is_complete and self._combined() != self.crc:
            for number in blocks:  # A second read may give other bytes.
                del known[number]
            raise DamagedCheckpointError(
                f"{self.file} does not match its CRC in bytes {self.at} to "
                f"{self.at + self.size}"
            )

    def _combined(self) -> int:
        total = 0
        for number in range(len(self.blocks)):
            length = min(BLOCK_BYTES, self.size - number * BLOCK_BYTES)
            total = crc32_combine(total, self.blocks[number], length)
        return total


class PartialCrcs(Struct):
    members: list[_Member] = []
    unguarded: list[str] = []  # the files that were read, and have no checksum


class CrcCheck:
    """Sees every block that one process reads, from any thread."""

    def __init__(self) -> None:
        self._members: dict[tuple[str, int], _Member] = {}
        self._unguarded: set[str] = set()
        self._lock = threading.Lock()

    def see(self, blob: Blob, start: int, data: memoryview) -> None:
        if blob.crc is None:
            self._unguarded.add(blob.file)
            return
        blocks = {
            (start + at) // BLOCK_BYTES: crc32(data[at : at + BLOCK_BYTES])
            for at in range(0, len(data), BLOCK_BYTES)
        }
        fresh = _Member(blob.file, blob.at, blob.size, blob.crc, {})
        with self._lock:
            self._members.setdefault((blob.file, blob.at), fresh).add(blocks)

    def partial(self) -> PartialCrcs:
        members = [m for m in self._members.values() if not m.is_complete]
        return PartialCrcs(members, sorted(self._unguarded))


def join_crcs(reports: Iterable[PartialCrcs]) -> PartialCrcs:
    """Check what the ranks have read between them. Return what is still unchecked."""
    members: dict[tuple[str, int], _Member] = {}
    unguarded: set[str] = set()
    for report in reports:
        unguarded.update(report.unguarded)
        for each in report.members:
            fresh = _Member(each.file, each.at, each.size, each.crc, {})
            members.setdefault((each.file, each.at), fresh).add(each.blocks)
    partial = [member for member in members.values() if not member.is_complete]
    return PartialCrcs(partial, sorted(unguarded))


def unchecked_notes(unchecked: PartialCrcs) -> list[str]:
    notes = []
    if files := unchecked.unguarded:
        notes.append(
            f"There is no checksum in {format_truncated(files, 3)}, so only its sizes "
            "and shapes were checked."
        )
    if files := sorted({member.file for member in unchecked.members}):
        notes.append(
            f"Some CRCs in {format_truncated(files, 3)} cover more than this job "
            "reads, so there only sizes and shapes were checked."
        )
    return notes
