"""Keeps a job that another has overtaken from undoing that one's work."""

from __future__ import annotations

from dataclasses import dataclass, field

from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Folder, find_folders, has_manifest


@dataclass
class Seen:
    """The folders that this process knows of, by the names that they were saved as."""

    # Its own attempts, and what was committed or overtaken at its last load or commit.
    settled: set[str] = field(default_factory=set)
    # Other processes' saves that had not committed at that load.
    unfinished: set[str] = field(default_factory=set)
    # The load found nothing, so whoever has saved since has begun the same job.
    any_lineage: bool = False


def survey(storage: Storage, folders: list[Folder] | None = None) -> Seen:
    """Look at the run. It takes one small read for each lineage and unfinished save."""
    seen = Seen()
    highest: dict[str, int] = {}  # by lineage, the steps of later commits
    for folder in reversed(find_folders(storage) if folders is None else folders):
        if not (attempt := folder.saved_as):
            continue
        if attempt.step > highest.get(attempt.lineage, -1):
            if not has_manifest(storage, folder):
                seen.unfinished.add(attempt.folder)
                continue
            highest[attempt.lineage] = attempt.step
        seen.settled.add(attempt.folder)
    return seen
