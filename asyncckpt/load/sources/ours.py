"""Reads the files of a checkpoint of ours. No byte leaves here unchecked."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

from asyncckpt.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    StorageError,
)
from asyncckpt.format import hashes
from asyncckpt.format.attachments import program_files
from asyncckpt.format.manifest import (
    Attachment,
    Index,
    Manifest,
    Saved,
    ShardFile,
    decode_index,
)
from asyncckpt.format.names import MANIFEST, attachment_path, whole_path
from asyncckpt.format.pieces import ReadItem, TensorInfo
from asyncckpt.format.regions import Region
from asyncckpt.load.plan import Span, holders, plan_spans
from asyncckpt.load.sources.base import requests
from asyncckpt.load.sources.crcs import PartialCrcs
from asyncckpt.storage import Entry, NoSuchFile, ShortRead, Storage
from asyncckpt.storage.catalog import Folder, damaged, gone, read_commit, rereading
from asyncckpt.threads import in_parallel


class Reader:
    """Reads one checkpoint, from any thread. Use it inside ``naming_damage``."""

    def __init__(self, storage: Storage, folder: Folder, manifest: Manifest) -> None:
        self.storage, self.folder, self.manifest = storage, folder, manifest
        self.place = storage.location / folder.name
        self._indexes: dict[int, Index] = {}
        self.saved = self.without_rng = Saved(manifest, self.index)

    @classmethod
    def open(cls, storage: Storage, folder: Folder, saved_as: str) -> Reader:
        """Open the checkpoint that was seen in ``folder`` before, and no other."""
        commit = read_commit(storage, folder)
        if commit is None or commit.manifest.folder != saved_as:
            raise gone(storage, folder)
        return cls(storage, folder, commit.manifest)

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        """Report a missing or short file as damage, unless all was deleted."""
        try:
            yield
        except (NoSuchFile, ShortRead) as error:
            try:
                self.storage.read(self.folder.file(MANIFEST), 0)
            except NoSuchFile:
                raise gone(self.storage, self.folder) from None
            if self.manifest.follows and isinstance(error, NoSuchFile):
                raise CheckpointNotFoundError(
                    f"{error} This is one node's part of a checkpoint in the local "
                    "tier. Only load() on a checkpointer with that tier joins them."
                ) from None
            raise damaged(self.storage, self.folder, error) from None
        except DamagedCheckpointError as error:
            raise damaged(self.storage, self.folder, error) from None

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            file = self.manifest.indexes[rank]
            read = partial(self.storage.read, self.folder.file(file.name), file.size)
            self._indexes[rank] = rereading(
                lambda: decode_index(read(), self.manifest, rank)
            )
        return self._indexes[rank]

    def fetch_indexes(self, ranks: Iterable[int]) -> None:
        absent = sorted({rank for rank in ranks if rank not in self._indexes})
        in_parallel(self.index, absent, self.storage.concurrency)

    def plan(self, items: Sequence[ReadItem]) -> list[Span]:
        held_by = [holders(self.manifest, item.tensor, item.region) for item in items]
        self.fetch_indexes(rank for ranks in held_by for rank, _ in ranks)
        return plan_spans(self.saved, items, held_by)

    def check_sizes(self, files: Iterable[ShardFile | Attachment]) -> None:
        """Check that each file exists at its exact size, and lies behind no link."""

        @cache
        def listing(folder: str) -> dict[str, Entry]:
            if folder and self.storage.has_links:
                above, _, name = folder.rpartition("/")
                if (entry := listing(above).get(name)) and entry.is_link:
                    raise DamagedCheckpointError(f"{folder} is a symbolic link")
            place = self.folder.file(folder) if folder else self.folder.name
            return {entry.name: entry for entry in self.storage.list(place)}

        for file in files:
            folder, _, name = file.name.rpartition("/")
            entry = listing(folder).get(name)
            if entry is None:
                raise NoSuchFile(f"{file.name} is missing")
            if entry.size != file.size:
                # This raises a clearer error if it is a link.
                self.storage.read(self.folder.file(file.name), 0)
                raise DamagedCheckpointError(
                    f"{file.name} has {entry.size} bytes, and should have {file.size}"
                )

    def are_equal(self, one: TensorInfo, other: TensorInfo, region: Region) -> bool:
        return one == other  # A hash covers a block, and not a tensor.

    def partial_crcs(self) -> PartialCrcs:
        return PartialCrcs()  # Each of our blocks has a hash of its own.

    def read_blocks(
        self, file: ShardFile | Attachment, start: int, out: memoryview
    ) -> None:
        rereading(partial(self._read_blocks, file, start, out))

    def read_several(self, reads: Sequence[tuple[ShardFile, int, memoryview]]) -> None:
        for read in reads:
            self.read_blocks(*read)

    def _read_blocks(
        self, file: ShardFile | Attachment, start: int, out: memoryview
    ) -> None:
        block = self.manifest.block_bytes
        self.storage.read_into(self.folder.file(file.name), start, out)
        for number, digest in enumerate(
            hashes.block_digests(out, block), start // block
        ):
            if digest != file.hashes[number]:
                raise DamagedCheckpointError(
                    f"{file.name} does not match its hash in bytes {number * block} "
                    f"to {min((number + 1) * block, file.size)}"
                )


def fetch_attachments(reader: Reader, rank: int, scratch: str) -> None:
    """Write all ranks' hook files into one folder, as ``save_state`` leaves them.

    Of several files with one name, a rank gets its own, or else the lowest rank's.
    """
    written: dict[str, dict[int, dict[str, Attachment]]] = {}
    for file in program_files(reader.manifest):
        found = attachment_path(file.name)
        assert found is not None  # the manifest was checked
        writer, path = found
        written.setdefault(whole_path(path), {}).setdefault(writer, {})[path] = file
    chosen = {}
    for path, by_writer in written.items():
        parts = by_writer.get(rank) or by_writer[min(by_writer)]
        chosen[path] = [parts[name] for name in sorted(parts)]
    reader.check_sizes([file for files in chosen.values() for file in files])

    def fetch(path: str) -> None:
        target = Path(scratch, path)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("xb") as out:
                for file in chosen[path]:
                    for start, stop in requests(reader, 0, file.size):
                        data = memoryview(bytearray(stop - start))
                        reader.read_blocks(file, start, data)
                        out.write(data)
        except CheckpointError:
            raise
        except OSError as error:
            raise StorageError(
                f"Cannot write {target} for the load hooks: {error.strerror}. Set "
                "TMPDIR to a folder with room for it."
            ) from error

    in_parallel(fetch, chosen, reader.storage.concurrency)
