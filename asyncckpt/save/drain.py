"""Uploads a save's files from the local tier to the run, checking each on the way."""

from __future__ import annotations

from contextlib import suppress

from asyncckpt.distributed import Rendezvous
from asyncckpt.errors import OutageError
from asyncckpt.format import hashes
from asyncckpt.save.landing import Landed
from asyncckpt.save.write import ShardWriter
from asyncckpt.threads import in_parallel
from asyncckpt.tier.exchange import FAULTS, Exchange, Scratch


class Drain:
    """A landed save on its way to the run. Every rank must be inside ``exchange``."""

    def __init__(
        self, landed: Landed, rendezvous: Rendezvous, exchange: Exchange
    ) -> None:
        self.landed, self._rendezvous, self._exchange = landed, rendezvous, exchange
        self._scratch = Scratch()

    def upload(self, writer: ShardWriter) -> None:
        """Write the shards that the landing took from the stager."""
        files = self.landed.files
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

    def note_commit(self) -> None:
        """Record that the run has it, before the program can learn that."""
        tier, attempt = self.landed.tier, self.landed.attempt
        self.landed.descent.committed, folder = attempt.identity, tier.folder
        tier.take_over()  # The run has decided that this job is the one that goes on.
        if self.landed.placement.is_leader and not folder.storage.abandoned:
            with suppress(*FAULTS):  # The next landing meets it too, and warns.
                folder.prepare(tier.run)
                folder.note_durable(attempt.identity)
                older = (f for f in folder.folders() if f.serial < attempt.serial)
                folder.remove([each.name for each in older])

    def _upload(self, writer: ShardWriter, number: int) -> None:
        landed, file = self.landed, self.landed.files[number]
        folder, own = landed.attempt.folder, landed.placement.own
        self._rendezvous.check()  # stop early if another rank has failed
        if held := landed.held.pop(f"{folder}/{file.name}", None):
            writer.write(number, held, file.hashes)
            return
        nodes = [own, *landed.placement.backups[own]]
        with self._scratch.lend(file.size) as data:
            try:
                self._exchange.fetch_blocks(
                    folder, file, 0, data, hashes.BLOCK_BYTES, nodes
                )
            except FAULTS as error:
                # As in an outage, the save is lost and training goes on.
                landed.tier.is_distrusted = True
                raise OutageError(
                    f"The local tier has lost a file of step {landed.attempt.step} "
                    f"before the run had it: {str(error).rstrip('.')}. Save again: the "
                    "next save goes straight to the run."
                ) from None
            writer.write(number, data, file.hashes)
