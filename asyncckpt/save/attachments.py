"""Stores a checkpoint's attached files: those of hooks, callbacks and a tokenizer."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import count
from pathlib import Path
from typing import Protocol

from asyncckpt.distributed import Rendezvous
from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import hashes, names
from asyncckpt.format.attachments import PROCESSOR_FOLDER, PROGRAMS_OWN
from asyncckpt.format.manifest import Attachment
from asyncckpt.format.names import attachment_name, attachment_path
from asyncckpt.storage.for_save import SaveStorage
from asyncckpt.threads import in_parallel


def store_attachments(
    storage: SaveStorage, rank: int, scratch: str
) -> list[Attachment]:
    def contents(path: str) -> AbstractContextManager[memoryview]:
        return nullcontext(_mapped(Path(scratch, path)))

    return store_files(storage, rank, sorted(_paths(Path(scratch), "")), contents)


def store_files(
    storage: SaveStorage,
    rank: int,
    paths: list[str],
    contents: Callable[[str], AbstractContextManager[memoryview]],
) -> list[Attachment]:
    folder = storage.attempt.folder

    def store(path: str) -> Attachment:
        with contents(path) as data:
            digests = hashes.block_digests(data, hashes.BLOCK_BYTES)
            name = storage.write(
                lambda retry: f"{folder}/{attachment_name(rank, path, retry)}", data
            )
        storage.sync_folder(name.rpartition("/")[0])
        return Attachment(name.removeprefix(f"{folder}/"), len(data), digests)

    files = in_parallel(store, paths, storage.concurrency)
    storage.confirm({f"{folder}/{file.name}": file.size for file in files})
    return files


def _paths(folder: Path, prefix: str) -> Iterator[str]:
    for child in folder.iterdir():
        path = prefix + child.name
        if child.is_symlink() or not (child.is_dir() or child.is_file()):
            problem = "is a link or a special file"
        elif attachment_path(attachment_name(0, path, 999)) is None:
            problem = "has a name that is too long, or is not Unicode"
        elif names.whole_path(path) != path:
            problem = "has a name that is reserved for the parts of large files"
        else:
            yield from _paths(child, f"{path}/") if child.is_dir() else [path]
            continue
        raise UnsupportedStateError(
            f"A save hook wrote {path!r}, which {problem}. Have it write plain files."
        )


def _mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        if not os.fstat(file.fileno()).st_size:
            return memoryview(b"")
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


Listing = dict[str, str]
"""For each file's path, a text that changes whenever the file does."""

_ROUND_SECONDS = 1.0
_GRACE_ROUNDS = 3


class LateFiles(Protocol):
    """Files for one save, in a folder that several ranks may share and write to."""

    #: On rank 0, the files of a tokenizer or processor, by their paths.
    processor: Mapping[str, bytes]

    def wait(self, seconds: float) -> bool:
        """Return whether this rank has written all of its files by then."""

    def is_urgent(self) -> bool:
        """Whether the commit must stop waiting for ranks that are still writing."""

    def listing(self) -> Listing:
        """The files that this rank offers to store."""

    def copies(self, paths: list[str]) -> AbstractContextManager[str]:
        """A folder with copies of these files, which the program cannot change."""


def store_late_files(
    files: LateFiles, rendezvous: Rendezvous, storage: SaveStorage
) -> list[Attachment] | None:
    """Wait until every rank has written its files, and store this rank's share."""
    _await_writers(files, rendezvous)
    with rendezvous.heartbeat():
        listing = files.listing()
    paths = dict(rendezvous.gather_and_decide(listing, _share_out)).get(rendezvous.rank)
    stored: list[Attachment] = []
    if paths:
        with rendezvous.heartbeat(), files.copies(paths) as copies:
            stored += store_attachments(storage, rendezvous.rank, copies)
    if rendezvous.rank == 0 and (more := _processor_files(files, paths or [])):
        with rendezvous.heartbeat():
            stored += store_files(
                storage, 0, sorted(more), lambda p: nullcontext(memoryview(more[p]))
            )
    return stored or None


def _processor_files(files: LateFiles, written: list[str]) -> dict[str, bytes]:
    """The tokenizer's files, unless the program has taken their folder's name."""
    if any(f"{path}/".startswith(PROCESSOR_FOLDER) for path in written):
        return {PROGRAMS_OWN: b""}
    return {PROCESSOR_FOLDER + path: data for path, data in files.processor.items()}


def _await_writers(files: LateFiles, rendezvous: Rendezvous) -> None:
    """Wait until all ranks have written their files, or briefly once one is urgent.

    A rank that waits for the commit may keep the others from ever finishing.
    """
    urgent_rounds = count(1)
    while True:
        with rendezvous.heartbeat():
            report = files.wait(_ROUND_SECONDS), files.is_urgent()
        done, urgent = rendezvous.gather_and_decide(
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
