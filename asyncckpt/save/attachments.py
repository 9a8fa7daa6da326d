"""Stores the files that users' hooks wrote into a scratch folder."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from asyncckpt.errors import UnsupportedStateError
from asyncckpt.format import hashes, parts
from asyncckpt.format.manifest import Attachment
from asyncckpt.format.names import attachment_name, attachment_path
from asyncckpt.storage import Storage, in_parallel


def store_attachments(
    storage: Storage, folder: str, rank: int, scratch: str
) -> list[Attachment]:
    def name_for(path: str, retry: int) -> str:
        return f"{folder}/{attachment_name(rank, path, retry)}"

    def store(name: str) -> Attachment:
        path, span = planned[name]
        data = _mapped(Path(scratch, path))[span]
        digests = hashes.block_digests(data, hashes.BLOCK_BYTES)
        name = storage.write(partial(name_for, name), data)
        storage.sync_folder(name.rpartition("/")[0])
        return Attachment(name.removeprefix(f"{folder}/"), len(data), digests)

    planned: dict[str, tuple[str, slice]] = {}
    for path in _paths(Path(scratch), ""):
        size, most = Path(scratch, path).stat().st_size, parts.PART_BYTES
        if size <= most or storage.location.is_local:
            planned[path] = path, slice(None)
            continue
        for number, start in enumerate(range(0, size, most)):
            planned[parts.part_path(path, number)] = path, slice(start, start + most)
    return in_parallel(store, sorted(planned), storage.concurrency)


def _paths(folder: Path, prefix: str) -> Iterator[str]:
    for child in folder.iterdir():
        path = prefix + child.name
        if child.is_symlink() or not (child.is_dir() or child.is_file()):
            problem = "is a link or a special file"
        elif attachment_path(attachment_name(0, parts.part_path(path, 0))) is None:
            problem = "has a name that is too long, or is not Unicode"
        elif parts.whole_path(path) != path:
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
