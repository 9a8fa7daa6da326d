"""Uploads a save's files from the local tier to the run, checking each on the way."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from asyncckpt.distributed import Rendezvous
from asyncckpt.errors import OutageError
from asyncckpt.format import hashes
from asyncckpt.format.manifest import Attachment, ShardFile
from asyncckpt.format.names import attachment_path
from asyncckpt.save.attachments import store_files
from asyncckpt.save.landing import Landed
from asyncckpt.save.write import ShardWriter
from asyncckpt.staging.spare import SpareBuffers
from asyncckpt.storage.for_save import SaveStorage
from asyncckpt.threads import in_parallel
from asyncckpt.tier.errors import TIER_ERRORS
from asyncckpt.tier.exchange import Exchange


class Drain:
    """A landed save on its way to the run. Every rank must be inside ``exchange``."""

    def __init__(
        self, landed: Landed, rendezvous: Rendezvous, exchange: Exchange
    ) -> None:
        self.landed, self._rendezvous, self._exchange = landed, rendezvous, exchange
        self._scratch = SpareBuffers()

    def upload(self, writer: ShardWriter) -> None:
        """Write the shards that are no longer in the stager."""
        files = {n: f for n, f in self.landed.files.items() if n not in writer.files}
        numbers = sorted(files, key=lambda number: -files[number].size)
        fitting = self.landed.tier.files_at_once(files[numbers[0]].size) if files else 1
        try:
            in_parallel(
                lambda number: self._upload(writer, number),
                numbers,
                min(fitting, writer.storage.concurrency),
            )
        finally:
            self._scratch.clear()

    def upload_attachments(self, storage: SaveStorage) -> list[Attachment] | None:
        """Write callbacks' files as they landed: the originals may be gone by now."""
        files = {
            found[1]: file
            for file in self.landed.attachments or ()
            if (found := attachment_path(file.name))
        }
        rank = self._rendezvous.rank
        stored = store_files(storage, rank, [*files], lambda p: self._read(files[p]))
        self._scratch.clear()
        return stored or None

    def note_commit(self) -> None:
        """Record that the run has it, before the program can learn that."""
        tier, attempt = self.landed.tier, self.landed.attempt
        self.landed.descent.committed, folder = attempt.identity, tier.folder
        tier.take_over()  # The run has decided that this job is the one that goes on.
        if self.landed.placement.is_leader and not folder.storage.abandoned:
            with suppress(*TIER_ERRORS):  # The next landing meets it too, and warns.
                folder.prepare(tier.run)
                folder.note_durable(attempt.identity)
                older = (f for f in folder.folders() if f.serial < attempt.serial)
                folder.remove([each.name for each in older])

    def _upload(self, writer: ShardWriter, number: int) -> None:
        landed, file = self.landed, self.landed.files[number]
        self._rendezvous.check()  # stop early if another rank has failed
        if data := landed.unwritten.pop(f"{landed.attempt.folder}/{file.name}", None):
            writer.write(number, data, file.hashes)
            return
        with self._read(file) as data:
            writer.write(number, data, file.hashes)

    @contextmanager
    def _read(self, file: ShardFile | Attachment) -> Iterator[memoryview]:
        """Lend a file's checked bytes, from this node or from a replica."""
        landed, own = self.landed, self.landed.placement.own
        folder, nodes = landed.attempt.folder, [own, *landed.placement.backups[own]]
        # The second try has another buffer, since a read that hung may yet land.
        for _ in range(2):
            is_read = False
            try:
                with self._scratch.lend(file.size) as data:
                    self._exchange.fetch_blocks(
                        folder, file, 0, data, hashes.BLOCK_BYTES, nodes
                    )
                    is_read = True
                    yield data
                return
            except TIER_ERRORS as error:
                if is_read:  # The upload has failed, and not the tier.
                    raise
                cause = str(error).rstrip(".")
        # As in an outage, the save is lost and training goes on.
        landed.tier.is_distrusted = True
        raise OutageError(
            f"The local tier has lost a file of step {landed.attempt.step} before the "
            f"run had it: {cause}. Save again: that save will bypass the tier."
        )
