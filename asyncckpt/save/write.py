"""Hashes and writes one rank's files, straight from the buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from math import prod

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from asyncckpt.distributed import Rendezvous
from asyncckpt.format import hashes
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
from asyncckpt.save.finite import fingerprint
from asyncckpt.save.history import History
from asyncckpt.save.holdings import RankListing
from asyncckpt.save.memory import Shortage
from asyncckpt.save.plan import SavePlan
from asyncckpt.save.reuse import ShardReuse
from asyncckpt.save.status import SaveStatus
from asyncckpt.staging.stager import Stager
from asyncckpt.storage import Storage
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


def write_share(
    rendezvous: Rendezvous,
    storage: SaveStorage,
    history: History,
    staged: Staged,
    replicas: dict[str, int],
    listing: RankListing,
) -> Ack:
    """Write this rank's files, and free its buffer. ``replicas`` are rank 0's."""
    plan, stager, rank = staged.plan, staged.stager, rendezvous.rank
    unequal = stager.replicas.differing(replicas)
    state, to_write = stager.state, FilesToWrite(plan, listing.dropped)
    copies = _copy_digests(staged, listing, rank)
    digests = _own_digests(staged, listing.staged, copies)
    files = _write_shards_and_index(
        rendezvous, storage, history, staged, to_write, listing
    )
    requires = plan.requires | (
        {STAGES} if state.has_parts or listing.dropped else set()
    )
    return Ack(
        files,
        store_attachments(storage, rank, staged.scratch) if staged.scratch else None,
        to_write.tensor_bytes,
        {n: replace(c, export={}) if rank else c for n, c in state.components.items()},
        digests,
        plan.shares.rules_digest,
        plan.shares.coverage,
        listing.announced,
        staged.stall + stager.stall,
        staged.waited,
        unequal,
        sorted(requires),
        copies,
        staged.shortage,
    )


def _write_shards_and_index(
    rendezvous: Rendezvous,
    storage: SaveStorage,
    history: History,
    staged: Staged,
    to_write: FilesToWrite,
    listing: RankListing,
) -> Uploaded:
    plan, rank, folder = staged.plan, rendezvous.rank, storage.attempt.folder
    stager, weights = staged.stager, history.weight_check(plan)
    reuse = ShardReuse(storage, rank, history.earlier)
    non_finite: list[str] = []
    ends: dict[int, bytes] = {}
    written: dict[int, ShardFile] = {}

    def write_shard(number: int) -> None:
        def name_for(retry: int) -> str:
            return f"{folder}/{shard_name(rank, number, retry)}"

        with stager.file(number) as whole:
            rendezvous.check()  # stop early if another rank has failed
            if rank == 0:
                ends[number] = weights.ends_in(number, whole)
            if number not in to_write.shards:
                return
            if not non_finite and (name := weights.non_finite_in(number, whole)):
                non_finite.append(name)
            with to_write.contents(number, whole) as data:
                file = written[number] = _store(storage, reuse, stager, name_for, data)
            storage.written.append(f"{folder}/{file.name}")

    in_parallel(write_shard, stager.order, storage.concurrency)
    stager.check()
    stager.release(in_use=storage.abandoned)
    files = [written[number] for number in to_write.shards]
    values = {name: Raw(data) for name, data in stager.state.values.items()}
    elsewhere = [n for t in listing.dropped.values() for n in (t.name, *t.aliases)]
    elsewhere += stager.state.duplicates
    index = encode_index(
        Index(
            files,
            to_write.pieces,
            listing.own,
            values,
            weights.frozen,
            weights.stored_as_buffers,
            elsewhere,
        )
    )
    rendezvous.check()
    name = storage.write(
        lambda retry: f"{folder}/{index_name(rank, retry)}", memoryview(index)
    )
    storage.written.append(name)
    storage.sync_folder(folder)
    reuse.remember(folder, files)
    return Uploaded(
        IndexFile(name.rpartition("/")[2], len(index), hashes.digest(index)),
        {file.name: file.size for file in files},
        weights.has_weights,
        min(non_finite, default=None),
        fingerprint(ends) if rank == 0 else "",
        copied=reuse.copied_bytes,
    )


def _store(
    storage: Storage,
    reuse: ShardReuse,
    stager: Stager,
    name_for: Callable[[int], str],
    data: memoryview,
) -> ShardFile:
    """Hash and write one shard, or have the store copy an equal earlier one."""
    if previous := reuse.candidate(data):
        digests = hashes.block_digests(data, hashes.BLOCK_BYTES)
        if digests == previous.hashes:
            name = reuse.copy_or_write(previous, name_for, data)
        else:
            name = storage.write(name_for, data)
    else:
        with _hashing_meanwhile(data, stager) as digests:
            name = storage.write(name_for, data)
    return ShardFile(name.rpartition("/")[2], len(data), digests)


@contextmanager
def _hashing_meanwhile(data: memoryview, stager: Stager) -> Iterator[list[str]]:
    """Yield a list that holds the block hashes once the ``with`` has ended."""
    digests: list[str] = []

    def hash_blocks() -> None:
        stager.yield_to_call()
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
