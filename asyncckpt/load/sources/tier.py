"""Reads a local checkpoint: from this node, else from a peer, else from the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from asyncckpt.errors import DamagedCheckpointError, format_truncated
from asyncckpt.format.manifest import (
    Attachment,
    Index,
    Manifest,
    ShardFile,
    decode_index,
    decode_manifest,
)
from asyncckpt.format.names import MANIFEST, attachment_path, writer_of
from asyncckpt.load.sources.ours import Reader
from asyncckpt.storage import NoSuchFile, ShortRead, Storage
from asyncckpt.storage.catalog import folder_of
from asyncckpt.tier.choice import Candidate
from asyncckpt.tier.errors import NoCopy
from asyncckpt.tier.exchange import Exchange

_NODE, _PEERS, _RUN = range(3)
# A read from memory only takes a core. Many more threads would fight over the GIL.
_READS_FROM_MEMORY = 3


class _NodeStorage(Storage):
    """The node's folder. A read of the run may also be left using a load's buffer."""

    def __init__(self, node: Storage, run: Storage, is_in_memory: bool) -> None:
        vars(self).update(vars(node))
        self._run, self._is_in_memory = run, is_in_memory

    @property
    def read_concurrency(self) -> int:
        return _READS_FROM_MEMORY if self._is_in_memory else super().read_concurrency

    @property
    def abandoned(self) -> bool:
        return super().abandoned or self._run.abandoned


class TierReader(Reader):
    """``open_twin`` opens the same save in the run, if that has it."""

    def __init__(
        self,
        exchange: Exchange,
        candidate: Candidate,
        run: Storage,
        is_in_memory: bool,
        open_twin: Callable[[], Reader] | None,
    ) -> None:
        self._exchange, self._candidate = exchange, candidate
        self._twin = open_twin and cache(open_twin)
        self._reads: list[tuple[int, int]] = []  # where each came from, and its bytes
        with self.naming_damage():
            manifest = self._fetch_manifest()
        storage = _NodeStorage(exchange.storage, run, is_in_memory)
        super().__init__(storage, folder_of(candidate.attempt), manifest)

    @property
    def bytes_read(self) -> list[int]:
        """Of shards: from this node's folder, from other nodes, and from the run."""
        places = _NODE, _PEERS, _RUN
        return [sum(n for at, n in self._reads if at == place) for place in places]

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        try:
            yield
        except (DamagedCheckpointError, NoSuchFile, ShortRead) as error:
            text = (
                f"Step {self._candidate.attempt.step} in the local tier is not whole: "
            )
            cause = str(error).removeprefix(text).rstrip(".")
            raise DamagedCheckpointError(f"{text}{cause}.") from None

    def index(self, rank: int) -> Index:
        if rank not in self._indexes:
            file = self.manifest.indexes[rank]
            try:
                data = self._exchange.fetch_index(
                    self.folder.name, file, self._holders(rank)
                )
                self._indexes[rank] = decode_index(data, self.manifest, rank)
            except NoCopy:
                if not self._twin:
                    raise
                self._indexes[rank] = self._twin().index(rank)
        return self._indexes[rank]

    def check_sizes(self, files: Iterable[ShardFile | Attachment]) -> None:
        """No one folder has all the files, and each read checks its own."""

    def read_blocks(
        self, file: ShardFile | Attachment, start: int, out: memoryview
    ) -> None:
        attached = attachment_path(file.name)
        rank = attached[0] if attached else writer_of(file.name)
        assert rank is not None  # the manifest and the index were checked
        try:
            is_own = self._exchange.fetch_blocks(
                self.folder.name,
                file,
                start,
                out,
                self.manifest.block_bytes,
                self._holders(rank),
            )
            self._reads.append((_NODE if is_own else _PEERS, len(out)))
        except NoCopy:
            # A read that was given up may yet land on top of the run's bytes.
            if not self._twin or self._exchange.storage.abandoned:
                raise
            twin = self._twin()
            files = twin.manifest.attachments if attached else twin.index(rank).files
            # An upload that was retried has another name there.
            same = next((f for f in files or () if f.hashes == file.hashes), None)
            if same is None:
                raise
            twin.read_blocks(same, start, out)
            self._reads.append((_RUN, len(out)))

    def _holders(self, rank: int) -> list[int]:
        candidate = self._candidate
        if rank < len(candidate.holders) and candidate.holders[rank]:
            return candidate.holders[rank]
        lost = [rank for rank, nodes in enumerate(candidate.holders) if not nodes]
        cause = (
            "more nodes were lost than its replicas cover"
            if candidate.is_complete
            else "a node was lost before its replicas were made"
        )
        raise NoCopy(
            f"{cause}, and none has the files of rank {format_truncated(lost)}"
        )

    def _fetch_manifest(self) -> Manifest:
        found: list[Manifest] = []

        def is_sound(data: memoryview) -> bool:
            found.append(decode_manifest(bytes(data)))
            return found[-1].folder == folder

        folder, copies = self._candidate.folder, self._candidate.manifests
        out, nodes = memoryview(bytearray(copies[0][1])), [node for node, _ in copies]
        self._exchange.fetch(f"{folder}/{MANIFEST}", 0, out, is_sound, nodes)
        return found[-1]
