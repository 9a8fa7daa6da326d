"""Hashes and writes one rank's files, straight from the buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from math import prod
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from asyncckpt.distributed import Rendezvous
from asyncckpt.format import hashes
from asyncckpt.format.best import Best
from asyncckpt.format.manifest import (
    STAGES,
    Attachment,
    Index,
    IndexFile,
    ShardFile,
    encode_index,
)
from asyncckpt.format.names import index_name, shard_name
from asyncckpt.format.pieces import (
    EXACT_KINDS,
    LAYER_KINDS,
    Component,
    Piece,
    TensorInfo,
    component_of,
    with_group,
)
from asyncckpt.save.attachments import store_attachments
from asyncckpt.save.duplicates import FilesToWrite
from asyncckpt.save.finite import WeightCheck, fingerprint
from asyncckpt.save.history import History
from asyncckpt.save.holdings import RankListing
from asyncckpt.save.memory import Shortage
from asyncckpt.save.plan import SavePlan
from asyncckpt.save.reuse import PreviousShards, ShardReuse
from asyncckpt.save.status import SaveStatus
from asyncckpt.save.union import Union
from asyncckpt.staging.stager import Stager
from asyncckpt.storage.for_save import SaveStorage
from asyncckpt.threads import Task, in_parallel


class Uploaded(Struct, frozen=True, omit_defaults=True):
    """Files that are durable."""

    index: IndexFile
    sizes: dict[str, int]  # of the shards
    has_weights: bool = False  # trainable ones
    non_finite: str | None = None  # the name of one with NaN or infinity
    fingerprint: str = ""  # of the weights, from rank 0
    copied: int = 0  # bytes that the store took from an earlier checkpoint


class Ack(Struct, omit_defaults=True):
    """A rank's acknowledgement that its files are durable."""

    files: Uploaded
    attachments: list[Attachment] | None
    nbytes: int
    components: dict[str, Component]
    own_digests: dict[str, str]
    rules_digest: str
    coverage: int
    announced: list[TensorInfo]  # each tensor comes from one rank at most
    stall: float
    waited: float
    unequal: list[str] = []  # replicated weights that differ from rank 0's
    requires: list[str] = []
    copy_digests: dict[str, str] = {}  # of whole weights that other ranks may have too
    shortage: Shortage | None = None


@dataclass
class Staged:
    """What the training thread hands to the background."""

    step: int
    metadata: bytes
    plan: SavePlan
    stager: Stager
    scratch: str | None  # the folder that hooks wrote to
    waited: float  # the seconds of the stall that went to the save before
    shortage: Shortage | None = None
    status: SaveStatus = field(default_factory=SaveStatus)
    stall: float = 0.0  # known once the stager is sealed
    keep_best: Best | None = None
    abandoned: tuple[str, ...] = ()  # as in `History`


class ShardWriter:
    """Hashes and writes one rank's shards to one folder. It is thread-safe."""

    def __init__(
        self, storage: SaveStorage, rank: int, earlier: PreviousShards
    ) -> None:
        self.storage, self._rank = storage, rank
        self.reuse = ShardReuse(storage, rank, earlier)
        self.files: dict[int, ShardFile] = {}  # by number

    def write(
        self,
        number: int,
        data: memoryview,
        digests: list[str] | None = None,
        before_hashing: Callable[[], object] = lambda: None,
    ) -> None:
        """Write one shard, or have the store copy an equal earlier one."""
        storage = self.storage

        def name_for(retry: int) -> str:
            return f"{storage.attempt.folder}/{shard_name(self._rank, number, retry)}"

        if previous := self.reuse.candidate(data):
            digests = digests or hashes.block_digests(data, hashes.BLOCK_BYTES)
        if previous and digests == previous.hashes:
            name = self.reuse.copy_or_write(previous, name_for, data)
        elif digests:
            name = storage.write(name_for, data)
        else:
            with _hashing_meanwhile(data, before_hashing) as digests:
                name = storage.write(name_for, data)
        storage.written.append(name)
        self.files[number] = ShardFile(
            name.rpartition("/")[2], len(data), digests or []
        )


class Share:
    """One rank's files, for the local tier, the run, or one after the other.

    ``replicas`` are rank 0's, and only rank 0 has the ``union``.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        history: History,
        staged: Staged,
        replicas: dict[str, int],
        listing: RankListing,
        union: Union | None,
    ) -> None:
        self.staged, self.listing, self.union = staged, listing, union
        self._rendezvous, self._history, self._replicas = rendezvous, history, replicas
        self.rank = rendezvous.rank
        self._is_whole = not staged.plan.slot_bytes
        # The files that were taken. Those of a whole share stay where they are.
        self._taken: dict[int, memoryview | None] = {}
        self._non_finite: list[str] = []
        self._ends: dict[int, bytes] = {}

    @property
    def has_all_files(self) -> bool:
        """Whether another writer can be given every shard again."""
        return self._is_whole and self.staged.stager.buffer is not None

    def write_shards(
        self, writer: ShardWriter, after_each: Callable[[], object] = lambda: None
    ) -> None:
        """Write the shards that are in memory, or still to be staged.

        If ``after_each`` raises, the rest stay in the stager for another call.
        """
        stager, found = self.staged.stager, self._found

        def write_shard(number: int) -> None:
            taken = self._taken.get(number)
            with nullcontext(taken) if taken else stager.file(number) as whole:
                self._rendezvous.check()  # stop early if another rank has failed
                if not taken:
                    self._taken[number] = whole if self._is_whole else None
                    self._look_at(number, whole)
                if number in found.to_write.shards:
                    with found.to_write.contents(number, whole) as data:
                        writer.write(number, data, before_hashing=stager.yield_to_call)
            after_each()

        if stager.buffer is not None:
            left = [n for n in stager.order if self._is_whole or n not in self._taken]
            in_parallel(write_shard, left, writer.storage.concurrency)
            stager.check()

    def release(self, *, in_use: bool = False) -> None:
        """Free the buffer. With ``in_use``, a write that was given up may read it."""
        self._taken = {}
        self.staged.stager.release(in_use=in_use)

    def _look_at(self, number: int, whole: memoryview) -> None:
        weights = self._found.weights
        if self.rank == 0:
            self._ends[number] = weights.ends_in(number, whole)
        is_judged = number in self._found.to_write.shards and not self._non_finite
        if is_judged and (name := weights.non_finite_in(number, whole)):
            self._non_finite.append(name)

    def finish(self, writer: ShardWriter) -> Ack:
        """Once ``writer`` has every shard, write the index and the files of hooks."""
        staged, listing, found, rank = self.staged, self.listing, self._found, self.rank
        plan, state, scratch = staged.plan, staged.stager.state, staged.scratch
        is_staged = state.has_parts or listing.dropped
        return Ack(
            self._write_index(writer),
            store_attachments(writer.storage, rank, scratch) if scratch else None,
            found.to_write.tensor_bytes,
            {
                n: replace(c, export={}) if rank else c
                for n, c in state.components.items()
            },
            found.digests,
            plan.shares.rules_digest,
            plan.shares.coverage,
            listing.announced,
            staged.stall + staged.stager.stall,
            staged.waited,
            found.unequal,
            sorted(plan.requires | ({STAGES} if is_staged else set())),
            found.copies,
            staged.shortage,
        )

    @cached_property
    def _found(self) -> _Findings:
        staged, listing = self.staged, self.listing
        unequal = staged.stager.replicas.differing(self._replicas)
        copies = _copy_digests(staged, listing, self.rank)
        return _Findings(
            FilesToWrite(staged.plan, listing.dropped),
            self._history.weight_check(staged.plan),
            unequal,
            copies,
            _own_digests(staged, listing.staged, copies),
        )

    def _write_index(self, writer: ShardWriter) -> Uploaded:
        storage, rank, state = writer.storage, self.rank, self.staged.stager.state
        to_write, weights = self._found.to_write, self._found.weights
        folder, files = (
            storage.attempt.folder,
            [writer.files[n] for n in to_write.shards],
        )
        dropped = self.listing.dropped.values()
        index = encode_index(
            Index(
                files,
                to_write.pieces,
                self.listing.own,
                {name: Raw(data) for name, data in state.values.items()},
                weights.frozen,
                weights.stored_as_buffers,
                [
                    *(n for t in dropped for n in (t.name, *t.aliases)),
                    *state.duplicates,
                ],
            )
        )
        self._rendezvous.check()
        name = storage.write(
            lambda retry: f"{folder}/{index_name(rank, retry)}", memoryview(index)
        )
        storage.written.append(name)
        storage.sync_folder(folder)
        writer.reuse.remember(folder, files)
        return Uploaded(
            IndexFile(name.rpartition("/")[2], len(index), hashes.digest(index)),
            {file.name: file.size for file in files},
            weights.has_weights,
            min(self._non_finite, default=None),
            fingerprint(self._ends) if rank == 0 else "",
            copied=writer.reuse.copied_bytes,
        )


class _Findings(NamedTuple):
    """What is worked out before the first file is taken, since it reads the stager."""

    to_write: FilesToWrite
    weights: WeightCheck
    unequal: list[str]
    copies: dict[str, str]
    digests: dict[str, str]


@contextmanager
def _hashing_meanwhile(
    data: memoryview, before: Callable[[], object]
) -> Iterator[list[str]]:
    """Yield a list that holds the block hashes once the ``with`` has ended."""
    digests: list[str] = []

    def hash_blocks() -> None:
        before()
        digests[:] = hashes.block_digests(data, hashes.BLOCK_BYTES)

    task = Task("asyncckpt-hash", hash_blocks)
    try:
        if len(data) > hashes.BLOCK_BYTES:
            task.start()
        yield digests
    finally:
        task.cancel()
        task.join()
    if not digests:  # The thread never began, or it failed.
        hash_blocks()


def _own_digests(
    staged: Staged, compared: list[str], copies: dict[str, str]
) -> dict[str, str]:
    """For each component, a hash of the weights and moments that were stored apart.

    Where all ranks' are equal, rank 0's copy can be loaded into any layout. The
    ``compared`` components need none, since `Union` has gone through their tensors.
    """
    state = staged.stager.state
    if len(state.groups[0]) == 1:
        return {}
    found: dict[str, list[Iterable[bytes | memoryview]]] = defaultdict(list)
    for name, component in state.components.items():
        if component.kind == "optimizer":
            found[name].append([state.values[name]])
        if name in copies:
            found[name].append([copies[name].encode()])
    for piece, _ in staged.plan.shares.parts:
        tensor = piece.tensor
        if tensor.rule is None and tensor.kind in EXACT_KINDS and not _is_layer(piece):
            owner = component_of(tensor.name, state.components) or ""
            if owner not in compared:
                found[owner].append(_contents(staged, tensor))
    return {name: hashes.digest_all(chain(*parts)) for name, parts in found.items()}


def _copy_digests(staged: Staged, listing: RankListing, rank: int) -> dict[str, str]:
    """For each component, a hash of the weights that are this rank's or group's own.

    Of a group, only the first rank gives one. So equal stages have equal hashes.
    """
    state = staged.stager.state
    if len(state.groups[0]) == 1:
        return {}
    own = {tensor.name: tensor for tensor in listing.own if tensor.kind in LAYER_KINDS}
    found: dict[str, list[Iterable[bytes | memoryview]]] = defaultdict(list)
    for piece, _ in staged.plan.shares.parts if own else ():
        tensor, rule = piece.tensor, piece.tensor.rule
        if tensor.name in own and _is_layer(piece):
            owner = component_of(tensor.name, state.components) or ""
            is_apart = own[tensor.name].per_rank or owner not in listing.staged
            if is_apart and (rule is None or state.groups[rule.group][0] == rank):
                found[owner].append(_contents(staged, with_group(tensor, 0)))
    return {name: hashes.digest_all(chain(*parts)) for name, parts in found.items()}


def _is_layer(piece: Piece) -> bool:
    """Whether it is a weight that the rank or its group holds whole."""
    tensor = piece.tensor
    is_whole = tensor.rule or piece.region.numel == prod(tensor.shape)
    return bool(is_whole) and tensor.kind in LAYER_KINDS and not tensor.inner


def _contents(staged: Staged, tensor: TensorInfo) -> Iterator[bytes | memoryview]:
    yield msgspec.json.encode((tensor, staged.plan.region_of(tensor.name)))
    yield from staged.plan.bytes_of(tensor, staged.stager)
