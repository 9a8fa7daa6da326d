"""Deletes what retention no longer keeps. Rank 0 runs it after a commit."""

from __future__ import annotations

from asyncckpt.errors import CheckpointError, some
from asyncckpt.format.best import Best, ranked
from asyncckpt.format.names import MANIFEST, Attempt
from asyncckpt.format.values import decode_metadata
from asyncckpt.log import logger
from asyncckpt.save.history import History
from asyncckpt.save.retention import Record, Retention
from asyncckpt.storage import Storage, in_parallel
from asyncckpt.storage.catalog import Folder, find_folders, found_damaged, read_commit


def prune(
    storage: Storage, retention: Retention, history: History, newest: Attempt
) -> None:
    """A failure only warns: the checkpoint stands, and the next save tries again."""
    try:
        _prune(storage, retention, history, newest)
    except CheckpointError as error:
        logger.warning(
            "Old checkpoints in %s were not deleted: %s", storage.location, error
        )


def _prune(
    storage: Storage, retention: Retention, history: History, newest: Attempt
) -> None:
    folders = [
        folder
        for folder in find_folders(storage)
        if folder.attempt
        and folder.attempt.lineage == newest.lineage
        and (folder.serial < newest.serial or folder.attempt == newest)
        and folder.name not in history.spared
        and storage.location / folder.name not in found_damaged
        and not folder.is_link
    ]
    known = _trusted(folders, retention, history)
    abandoned = set()

    def look(folder: Folder) -> Record | None:
        if record := known.get(folder.name):
            return record
        commit = read_commit(storage, folder)
        if commit is None:
            abandoned.add(folder.name)
            return None
        try:
            manifest = commit.manifest
            record = Record(
                folder.name, manifest.step, decode_metadata(manifest.metadata)
            )
        except CheckpointError as error:
            history.spared.add(folder.name)
            logger.warning("%s Retention leaves it alone.", error)
            return None
        return record if manifest.folder == folder.name else None

    records = list(filter(None, in_parallel(look, folders, storage.concurrency)))
    history.records = {record.folder: record for record in records}
    if newest.folder not in history.records:
        return  # it is gone already, so the older ones are all there is
    if retention.best and len(records) > (retention.last or 1):
        _warn_if_unranked(retention.best, records, history)
    expired = {record.folder for record in retention.expired(records)} - history.in_use
    for name in expired:
        del history.records[name]

    def remove(name: str) -> None:
        # The manifest first, and durably: half a checkpoint must never look committed.
        # One that is gone already may still lack its fsync.
        storage.delete([f"{name}/{MANIFEST}"])
        storage.remove_folder(name)
        logger.debug("Deleted %s", storage.location / name)

    gone = expired | abandoned
    # Newest first, so that one folder that cannot be deleted holds up no later one.
    doomed = [f.name for f in reversed(folders) if f.name in gone]
    in_parallel(remove, doomed, 1 if storage.location.is_local else storage.concurrency)


def _warn_if_unranked(best: Best, records: list[Record], history: History) -> None:
    if not (history.warned_of_metric or ranked(best, records, lambda r: r.metadata)):
        history.warned_of_metric = True
        keys = {repr(key) for record in records for key in record.metadata}
        logger.warning(
            "keep_best has nothing to keep so far: no checkpoint has a number for %r "
            "in its metadata. The keys there are: %s.",
            best.metric,
            some(sorted(keys)) or "none",
        )


def _trusted(
    folders: list[Folder], retention: Retention, history: History
) -> dict[str, Record]:
    """What is remembered of those that stand in for no other, and need no new look."""
    older = folders[: -(retention.last or 1) - 1]
    known = [history.records[f.name] for f in older if f.name in history.records]
    if best := retention.best:
        for record in ranked(best, known, lambda record: record.metadata)[: best.count]:
            known.remove(record)
    return {record.folder: record for record in known}
