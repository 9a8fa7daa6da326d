"""Deletes what retention no longer keeps. Rank 0 runs it after a commit."""

from __future__ import annotations

from contextlib import suppress

from asyncckpt.errors import CheckpointError, format_truncated
from asyncckpt.format.best import Best, ranked
from asyncckpt.format.names import Attempt
from asyncckpt.format.values import decode_metadata
from asyncckpt.log import logger
from asyncckpt.save.history import History
from asyncckpt.save.retention import CommitRecord, Retention
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import (
    Folder,
    find_folders,
    folder_of,
    found_damaged,
    has_manifest,
    listed_damage,
    read_commit,
    remove_checkpoint,
)
from asyncckpt.storage.for_save import Deletable, writer_of
from asyncckpt.storage.rivals import KnownFolders
from asyncckpt.threads import in_parallel


def prune(
    storage: Storage, retention: Retention, history: History, newest: Attempt
) -> None:
    """Delete expired checkpoints. A failure only warns: the next save retries."""
    try:
        _prune(storage, retention, history, newest)
    except CheckpointError as error:
        logger.warning(
            "Old checkpoints in %s were not deleted: %s", storage.location, error
        )


def find_deletable(
    storage: Storage,
    retention: Retention,
    history: History,
    attempt: Attempt,
    folders: list[Folder],
) -> list[Deletable]:
    """Return what ``attempt`` may delete if the disk is full, the least valuable first.

    That is the folders of killed saves, and what an interrupted pruning left behind.
    """
    if not (storage.can_fill_up and retention.deletes):
        return []
    seen, debris, expired = history.seen, [], []
    assert seen
    with suppress(CheckpointError):  # The save may well need none of this space.
        debris = _killed_saves(storage, seen, attempt, folders)
        if not history.is_pruned:
            older = _prunable(storage, history, attempt, folders)
            records, unfinished = _read(storage, retention, history, older)
            debris += [f.name for f in unfinished if f.name in seen.settled]
            expired = [record.folder for record in retention.expired(records)]
    # The loaded checkpoint goes last. It has expired after a rollback.
    expired.sort(key=lambda name: name == history.earlier.folder)
    return [Deletable(name, False) for name in debris] + [
        Deletable(name, True) for name in expired if name not in history.in_use
    ]


def _prune(
    storage: Storage, retention: Retention, history: History, newest: Attempt
) -> None:
    seen, listed, own = history.seen, find_folders(storage), folder_of(newest)
    assert seen
    folders = _prunable(storage, history, newest, listed)
    records, unfinished = _read(storage, retention, history, folders)
    if newest.folder not in history.records:
        # The new checkpoint is gone already, so the older ones are all there is.
        return
    if any(r.step >= newest.step and r.folder not in seen.settled for r in records):
        return  # another process is ahead, and the pruning is its job
    for folder in _of_lineage(listed, newest):
        if folder.order > own.order and has_manifest(storage, folder):
            return  # A newer commit of this lineage exists, so that process prunes.
    if retention.best and len(records) > (retention.last or 1):
        _warn_if_unranked(retention.best, records, history)
    expired = {record.folder for record in retention.expired(records)}
    in_use = expired & history.in_use
    expired -= in_use
    for name in expired:
        del history.records[name]
    gone = expired | {
        folder.name
        for folder in unfinished
        if folder.name in seen.settled or _has_ended(storage, seen, folder)
    }
    # Newest first, so that one folder that cannot be deleted holds up no later one.
    doomed = [f.name for f in reversed(folders) if f.name in gone]
    workers = storage.delete_concurrency
    in_parallel(lambda name: remove_checkpoint(storage, name), doomed, workers)
    history.left_empty |= gone & history.removed
    history.removed = gone
    history.is_pruned = not in_use


def _of_lineage(folders: list[Folder], attempt: Attempt) -> list[Folder]:
    return [
        folder
        for folder in folders
        if folder.saved_as and folder.saved_as.lineage == attempt.lineage
        if not folder.is_link
    ]


def _prunable(
    storage: Storage, history: History, newest: Attempt, folders: list[Folder]
) -> list[Folder]:
    """The lineage's folders up to ``newest`` that retention counts and may delete."""
    last = folder_of(newest).order
    return [
        folder
        for folder in _of_lineage(folders, newest)
        if folder.attempt
        and folder.order <= last
        and folder.name not in history.spared
        and folder.name not in history.left_empty
        and storage.location / folder.name not in found_damaged
    ]


def _read(
    storage: Storage, retention: Retention, history: History, folders: list[Folder]
) -> tuple[list[CommitRecord], list[Folder]]:
    """Return the commits, which ``history`` then remembers, and the other folders."""
    known = _trusted(folders, retention, history)
    uncommitted = set()

    def look(folder: Folder) -> CommitRecord | None:
        if record := known.get(folder.name):
            return record
        commit = read_commit(storage, folder)
        if commit is None:
            uncommitted.add(folder.name)
            return None
        try:
            manifest = commit.manifest
            metadata = decode_metadata(manifest.metadata)
        except CheckpointError as error:
            history.spared.add(folder.name)
            logger.warning("%s Retention leaves it alone.", error)
            return None
        if manifest.folder != folder.name:
            return None
        if before := history.records.get(folder.name):
            is_whole = before.is_whole
        # A job that was suspended may have put a manifest into a folder that was
        # emptied.
        else:
            is_whole = folder.name == history.committed or not listed_damage(
                manifest, storage.list(folder.name)
            )
        return CommitRecord(
            folder.name, manifest.step, metadata, manifest.finite, is_whole
        )

    records = list(filter(None, in_parallel(look, folders, storage.concurrency)))
    history.records = {record.folder: record for record in records}
    return records, [folder for folder in folders if folder.name in uncommitted]


def _has_ended(storage: Storage, seen: KnownFolders, folder: Folder) -> bool:
    """Whether another process's unfinished save will go no further.

    Without a lock to tell, one that was there at the load counts as a dead job's.
    """
    writer = writer_of(storage, folder.name)
    return writer == "dead" or (writer == "unknown" and folder.name in seen.unfinished)


def _killed_saves(
    storage: Storage, seen: KnownFolders, attempt: Attempt, folders: list[Folder]
) -> list[str]:
    """Other processes' unfinished saves that have ended.

    A job that is killed in its first save leaves one of a lineage that nobody resumes.
    """
    found = []
    for folder in folders:
        if not folder.attempt or folder.is_link or folder.name in seen.settled:
            continue
        if has_manifest(storage, folder) or not _has_ended(storage, seen, folder):
            continue
        if (
            folder.attempt.lineage == attempt.lineage
            or writer_of(storage, folder.name) == "dead"
            # Else it may be a checkpoint of another job that has lost its manifest.
            or all(
                other.name in seen.unfinished
                for other in _of_lineage(folders, folder.attempt)
            )
        ):
            found.append(folder.name)
    return found


def _warn_if_unranked(
    best: Best, records: list[CommitRecord], history: History
) -> None:
    if not (history.warned_of_metric or ranked(best, records, lambda r: r.metadata)):
        history.warned_of_metric = True
        keys = {repr(key) for record in records for key in record.metadata}
        logger.warning(
            "keep_best has nothing to keep so far: no checkpoint has a number for %r "
            "in its metadata. The keys there are: %s.",
            best.metric,
            format_truncated(sorted(keys)) or "none",
        )


def _trusted(
    folders: list[Folder], retention: Retention, history: History
) -> dict[str, CommitRecord]:
    """Return cached records of old checkpoints.

    The newest, the best and the last finite are read again: they justify deletions.
    """
    cached = [history.records[f.name] for f in folders if f.name in history.records]
    again = {f.name for f in folders[-(retention.last or 1) - 1 :]}
    again |= {record.folder for record in retention.best_of(cached)}
    again |= {record.folder for record in retention.last_finite_of(cached)}
    return {record.folder: record for record in cached if record.folder not in again}
