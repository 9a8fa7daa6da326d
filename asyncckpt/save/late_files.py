"""Stores files that the program goes on writing after the snapshot was taken."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Protocol

from asyncckpt.format.manifest import Attachment
from asyncckpt.ranks import Meeting
from asyncckpt.save.attachments import store_attachments
from asyncckpt.storage import Storage


class LateFiles(Protocol):
    """Files for one save, in a folder that several ranks may share and write to."""

    def wait(self) -> None:
        """Block until this rank has written all of its files."""

    def claim(self, token: str) -> AbstractContextManager[str | None]:
        """A folder with the files that this rank stores, if there are any.

        ``token`` is the same on all ranks, and is used by no other save.
        """


def store_late_files(
    files: LateFiles, meeting: Meeting, storage: Storage, folder: str
) -> list[Attachment]:
    """Wait until every rank has written its files, and store this rank's share."""
    with meeting.busy():
        files.wait()
    meeting.agree(None, lambda _: None)
    with meeting.busy(), files.claim(folder) as claimed:
        if claimed is None:
            return []
        return store_attachments(storage, folder, meeting.rank, claimed)
