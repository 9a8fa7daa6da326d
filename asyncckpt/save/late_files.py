"""Stores files that the program goes on writing after the snapshot was taken."""

from __future__ import annotations

from contextlib import AbstractContextManager
from itertools import count
from typing import Protocol

from asyncckpt.format.manifest import Attachment
from asyncckpt.ranks import Meeting
from asyncckpt.save.attachments import store_attachments
from asyncckpt.storage import Storage

Listing = dict[str, str]
"""For each file's path, a text that changes whenever the file does."""

_ROUND_SECONDS = 1.0
_GRACE_ROUNDS = 3


class LateFiles(Protocol):
    """Files for one save, in a folder that several ranks may share and write to."""

    def wait(self, seconds: float) -> bool:
        """Return whether this rank has written all of its files by then."""

    def is_urgent(self) -> bool:
        """Whether the commit must stop waiting for ranks that are still writing."""

    def listing(self) -> Listing:
        """The files that this rank offers to store."""

    def copies(self, paths: list[str]) -> AbstractContextManager[str]:
        """A folder with copies of these files, which the program cannot change."""


def store_late_files(
    files: LateFiles, meeting: Meeting, storage: Storage, folder: str
) -> list[Attachment] | None:
    """Wait until every rank has written its files, and store this rank's share."""
    _await_writers(files, meeting)
    with meeting.busy():
        listing = files.listing()
    paths = dict(meeting.agree(listing, _share_out)).get(meeting.rank)
    if not paths:
        return None
    with meeting.busy(), files.copies(paths) as copies:
        return store_attachments(storage, folder, meeting.rank, copies)


def _await_writers(files: LateFiles, meeting: Meeting) -> None:
    """A rank that waits for the commit may keep the others from ever finishing."""
    urgent_rounds = count(1)
    while True:
        with meeting.busy():
            report = files.wait(_ROUND_SECONDS), files.is_urgent()
        done, urgent = meeting.agree(
            report, lambda each: (all(r[0] for r in each), any(r[1] for r in each))
        )
        if done or (urgent and next(urgent_rounds) == _GRACE_ROUNDS):
            return


def _share_out(listings: list[Listing]) -> list[tuple[int, list[str]]]:
    """Give each file to the lowest rank that sees it."""
    owners: dict[tuple[str, str], int] = {}
    for rank, listing in enumerate(listings):
        for file in listing.items():
            owners.setdefault(file, rank)
    shares: dict[int, list[str]] = {}
    for (path, _), rank in owners.items():
        shares.setdefault(rank, []).append(path)
    return list(shares.items())
