"""A simulated rank: a real plan and index, over shards that are holes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path

import msgspec
from msgspec import Raw

from asyncckpt.format import hashes
from asyncckpt.format.manifest import Index, IndexFile, ShardFile, encode_index
from asyncckpt.format.names import index_name, shard_name
from asyncckpt.format.pieces import State
from asyncckpt.save.duplicates import FilesToWrite
from asyncckpt.save.history import History
from asyncckpt.save.holdings import RankListing, RankSets
from asyncckpt.save.plan import SavePlan, make_plan
from asyncckpt.save.shares import divide
from asyncckpt.save.write import Ack, Uploaded
from asyncckpt.staging.replicas import ReplicaSample
from asyncckpt.state.packing import Packed
from benchmarks.scale_job import Job


class SimulatedRank:
    """Stands in for a rank's `Stager`, and for its upload.

    One that no load reads from takes rank 0's files and an empty index, to save time.
    """

    def __init__(self, job: Job, rank: int, *, is_read: bool) -> None:
        self.rank, self._is_read = rank, is_read
        state = job.state(rank) if is_read else _first(job)[0]
        self.state = replace(state, pieces=[])
        self.plan = _plan(state, rank) if is_read else _borrowed_plan(job, rank)
        self.replicas = ReplicaSample([])
        self._job = job
        self._sets = RankSets(self.plan, state, rank)
        self.holdings = self._sets.holdings({})
        self.ack: Ack | None = None

    def new_history(self) -> History:
        return History(_sets=self._sets)

    def read(self, file: int, start: int, stop: int) -> Iterator[bytes]:
        """Yield a few bytes that no other tensor has."""
        content = self._job.content(self._names[file, start])
        yield hashes.digest(content.encode()).encode()

    @cached_property
    def _names(self) -> dict[tuple[int, int], str]:
        return {
            (file, at): tensor.name
            for file, (shard, _) in enumerate(self.plan.files)
            for tensor, _, at in shard.parts
        }

    def write(self, folder: Path, listing: RankListing) -> Ack:
        """Make this rank's files, as `write_share` does."""
        folder.mkdir(parents=True, exist_ok=True)
        to_write, files = FilesToWrite(self.plan, listing.dropped), []
        for number, shard in to_write.shards.items():
            name = shard_name(self.rank, number)
            (folder / name).touch()
            os.truncate(folder / name, shard.size)
            blocks = -(-shard.size // hashes.BLOCK_BYTES)
            files.append(ShardFile(name, shard.size, [hashes.digest(b"")] * blocks))
        index, components = b"{}", self.state.components
        if self._is_read:
            values = dict.fromkeys(components, Raw(msgspec.json.encode(Packed(None))))
            elsewhere = list(listing.dropped)
            index = encode_index(
                Index(files, to_write.pieces, listing.own, values, elsewhere=elsewhere)
            )
        (folder / index_name(self.rank)).write_bytes(index)
        self.ack = Ack(
            files=Uploaded(
                IndexFile(index_name(self.rank), len(index), hashes.digest(index)),
                {file.name: file.size for file in files},
            ),
            attachments=None,
            nbytes=to_write.tensor_bytes,
            components=components,
            own_digests={"optimizer": hashes.digest(b"")},
            rules_digest=self.plan.shares.rules_digest,
            coverage=self.plan.shares.coverage,
            announced=listing.announced,
            stall=0.0,
            waited=0.0,
        )
        return self.ack


def _plan(state: State, rank: int) -> SavePlan:
    return make_plan(state.pieces, [((1 << 60,), None)], state.groups, rank)


@lru_cache(1)
def _first(job: Job) -> tuple[State, SavePlan]:
    state = job.state(0)
    return state, _plan(state, 0)


def _borrowed_plan(job: Job, rank: int) -> SavePlan:
    """Return rank 0's plan, with what the commit checks of ``rank``'s."""
    plan = _first(job)[1]
    if job.strategy != "fsdp1":
        return plan
    state = job.state(rank)
    own = divide([p for p in state.pieces if p.scattered], state.groups, rank)
    shares = replace(plan.shares, coverage=own.coverage, announced=own.announced)
    return replace(plan, shares=shares)
