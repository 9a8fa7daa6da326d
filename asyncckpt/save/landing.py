"""A save's way into the local tier, in the order it runs.

A fault of the tier is never raised here. Each rank carries it to the next round, and
all then leave the landing out, or end it with fewer replicas.
A save to the run goes on.
"""

from __future__ import annotations

import secrets
import time
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from msgspec import Struct, structs

from asyncckpt import metrics
from asyncckpt.distributed import Rendezvous
from asyncckpt.errors import StorageError
from asyncckpt.format.manifest import Attachment, ShardFile, encode_manifest
from asyncckpt.format.names import MANIFEST, Attempt
from asyncckpt.log import logger, size_text
from asyncckpt.save import commit, replicas
from asyncckpt.save.attachments import store_late_files
from asyncckpt.save.joining import agree_on_share
from asyncckpt.save.reuse import PreviousShards
from asyncckpt.save.write import Ack, ShardWriter, Share
from asyncckpt.storage.for_save import SaveStorage
from asyncckpt.tier.errors import TIER_ERRORS
from asyncckpt.tier.exchange import Exchange
from asyncckpt.tier.placement import Placement
from asyncckpt.tier.state import Descent, Tier

if TYPE_CHECKING:
    from asyncckpt.save.task import SaveTask

_MOST_POSTED_BYTES = 7 << 20  # The c10d store takes 8 MiB at once.


class _Report(Struct, frozen=True, array_like=True):
    """What a rank knows before a landing. The last three are a node's first rank's."""

    nbytes: int | None  # None if it took no snapshot
    has_window: bool
    fault: str
    free: int = 0
    used: int = 0
    highest: int = 0  # serial


class _Plan(Struct, frozen=True):
    attempt: Attempt
    needs_durable: bool
    lands: bool = False
    fault: str = ""
    # The job ends with this save, so it is uploaded from its buffer, with no replicas.
    is_last: bool = False


class _Written(Struct, frozen=True):
    """The verdict on the ranks' own files. The stall is the slowest rank's."""

    fault: str
    stall: float = 0.0
    unequal: list[str] = []
    is_finite: bool = True


class _Stopped(Exception):
    """Ends the writing of shards, and leaves the rest in the stager."""


class LandingStorage(SaveStorage):
    """The node's folder, as one save writes to it. A write that fails raises nothing.

    With ``keeps``, a shard that it could not take is copied to memory for the drain.
    """

    def __init__(self, tier: Tier, attempt: Attempt, *, keeps: bool) -> None:
        super().__init__(tier.folder.storage, attempt, [])
        self.faults, self.keeps = tier.disk, keeps
        self.unwritten: dict[str, memoryview] = {}

    def write(self, name_for: str | Callable[[int], str], data: memoryview) -> str:
        with self.faults.catching():
            if not self.faults.first:
                return super().write(name_for, data)
        name = name_for if isinstance(name_for, str) else name_for(0)
        if self.keeps:
            self.unwritten[name] = memoryview(bytes(data))
        return name

    def sync_folder(self, folder: str) -> None:
        with self.faults.catching():
            if not self.faults.first:
                super().sync_folder(folder)

    def stop_at_fault(self) -> None:
        if self.faults.first:
            raise _Stopped


@dataclass
class Landed:
    """What a landing leaves for the save to the run, even if it was left out."""

    tier: Tier
    descent: Descent
    placement: Placement
    attempt: Attempt
    share: Share | None = None  # None if no file was taken from the stager
    files: dict[int, ShardFile] = field(default_factory=dict)  # those that were
    unwritten: dict[str, memoryview] = field(default_factory=dict)  # of those
    attachments: list[Attachment] | None = None
    has_manifest: bool = False
    # Whether the drain reads from the tier alone. It is equal on all ranks.
    is_in_tier: bool = False


def land(task: SaveTask, rendezvous: Rendezvous, cleanup: ExitStack) -> Landed:
    """Write the snapshot to the nodes. Its folder stays locked until ``cleanup``."""
    context, staged, status = task.context, task.staged, task.status
    tier, history = context.tier, context.saves.history
    assert tier

    # 1. Each node drops what it no longer needs. Rank 0 names the folder, if it fits.
    status.stage = "preparing the local tier"
    plan, placement = _agree(task, rendezvous, tier)
    landed, fault = Landed(tier, tier.descent, placement, plan.attempt), plan.fault
    tier.needs_durable = plan.needs_durable
    if not plan.lands:
        _report(rendezvous, tier, fault, f"Step {task.step} is not in the local tier")
        return landed
    assert staged

    # 2. Each rank writes its own files.
    share = landed.share = agree_on_share(rendezvous, history, staged)
    keeps = not (context.is_local_only or share.has_all_files)
    storage = LandingStorage(tier, plan.attempt, keeps=keeps)
    if placement.is_leader and not context.is_local_only:
        cleanup.callback(_drop_if_outdated, landed)  # once it is unlocked
    cleanup.enter_context(storage)
    cleanup.callback(_discard_without_manifest, landed, storage)
    status.stage = "writing its files to the local tier"
    writer = ShardWriter(storage, task.rank, PreviousShards())
    landed.files, landed.unwritten = writer.files, storage.unwritten
    ack = _write(task, rendezvous, share, writer, storage, placement)
    landed.attachments = ack.attachments if ack else None

    count = 0 if plan.is_last else placement.replicas
    with tier.exchange(rendezvous, placement) as exchange:
        # 3. Rank 0 checks every rank's acknowledgement, and makes the manifest.
        if ack and count:
            replicas.offer(exchange, task.rank, ack)
        written, manifest = _approve(rendezvous, exchange, landed, share, ack)
        if fault := written.fault:
            _report(
                rendezvous, tier, fault, f"Step {task.step} is not in the local tier"
            )
            return landed
        history.per_rank_names |= frozenset(written.unequal)
        status.slowest_stall, landed.has_manifest = written.stall, True

        # 4. Each node writes the manifest, and fetches the files that it backs up.
        status.stage = "copying its files to other nodes"
        with rendezvous.heartbeat():
            if placement.is_leader:
                with tier.disk.catching():
                    data = manifest or zlib.decompress(exchange.posted(MANIFEST))
                    storage.commit(f"{plan.attempt.folder}/{MANIFEST}", data)
            with tier.links.catching():
                if count and not tier.links.first:
                    replicas.fetch(exchange, tier, placement, plan.attempt.folder)
        disk, links = rendezvous.gather_and_decide(
            (tier.disk.first, tier.links.first if count else ""),
            lambda by_rank: [*map(_first_fault, zip(*by_rank, strict=True))],
        )
        fault, seconds = disk or links, time.monotonic() - task.started

    # 5. Free the buffer. Only a complete checkpoint lets each node drop the one before.
    landed.is_in_tier = not (disk or plan.is_last)
    if landed.is_in_tier:
        share.release()
    _report(rendezvous, tier, fault, f"Step {task.step} lacks a copy in the local tier")
    if not fault and count == placement.replicas and written.is_finite:
        tier.loaded = None
        if placement.is_leader:
            with suppress(*TIER_ERRORS):  # The next landing prunes again, and reports.
                tier.folder.note_complete(plan.attempt.folder)
                tier.folder.prune()
    tier.metrics = metrics.of_landing(
        task.step, written.stall, seconds, 0 if fault else count
    )
    if rendezvous.rank == 0 and written.is_finite and not fault:
        tier.note_sound(task.step)
        logger.debug("Saved step %d to the local tier in %.3f s", task.step, seconds)
    return landed


def _drop_if_outdated(landed: Landed) -> None:
    """Later local saves had to leave this one alone while it drained."""
    if not landed.tier.folder.storage.abandoned:
        with suppress(*TIER_ERRORS):
            landed.tier.folder.prune(only=landed.attempt.folder)


def _discard_without_manifest(landed: Landed, storage: LandingStorage) -> None:
    if not landed.has_manifest:
        storage.discard_written()


def _agree(
    task: SaveTask, rendezvous: Rendezvous, tier: Tier
) -> tuple[_Plan, Placement]:
    tier.disk.reset()
    tier.links.reset()
    while True:
        placement, report = tier.placement_for(rendezvous), None
        if placement:
            with rendezvous.heartbeat():
                report = _look(task, tier, placement)
        reports, plan = rendezvous.gather(report, _Report | None), None
        if reports and None not in reports:
            assert placement
            with rendezvous.heartbeat():
                plan = _plan(task, tier, placement, reports)
        if plan := rendezvous.decide(plan, _Plan | None):
            assert placement
            return plan, placement
        tier.find_nodes(rendezvous)


def _look(task: SaveTask, tier: Tier, placement: Placement) -> _Report:
    plan = task.staged.plan if task.staged else None
    report = partial(
        _Report, plan.file_bytes if plan else None, bool(plan and plan.slot_bytes)
    )
    if tier.is_distrusted and not task.context.is_local_only:
        tier.is_distrusted = False
        return report("it has lost files of the save before.")
    with tier.disk.catching():
        if placement.is_leader and not tier.disk.first:
            folder = tier.folder
            folder.prepare(tier.run)
            folder.remove(tier.passed_over)
            tier.passed_over = []
            folder.prune(spared=tier.loaded)
            highest = max((each.serial for each in folder.folders()), default=0)
            return report("", *folder.free_and_used(), highest)
    return report(tier.disk.first)


def _plan(
    task: SaveTask, tier: Tier, placement: Placement, reports: list[_Report]
) -> _Plan:
    context, descent = task.context, tier.descent
    highest = max(report.highest for report in reports)
    if not tier.serial:
        tier.take_over(highest)
    tier.serial += 1
    if context.is_local_only:
        attempt = Attempt(task.step, 0, descent.lineage, secrets.token_hex(4))
        run = context.other_saves
        assert run
        is_draining = run.latest and not run.latest.outcome.known.is_set()
        needs_durable = not is_draining and bool(
            run.outage.lost or not descent.committed
        )
    else:
        assert task.staged
        attempt = commit.new_attempt(context.saves.history, task.staged)
        descent.begin(attempt)
        needs_durable = False
    attempt = replace(attempt, serial=tier.serial)

    sizes = [report.nbytes for report in reports if report.nbytes is not None]
    if len(sizes) < len(reports):  # That rank's buffer is still bound for the run.
        return _Plan(attempt, needs_durable)
    tier.state_space(sizes, [None if r.fault else r.free + r.used for r in reports])
    fault = _first_fault([report.fault for report in reports])
    if highest >= attempt.serial:
        fault = fault or "a later job of this run is using the same folder."
    fault = fault or _lack_of_space(placement, sizes, reports)
    is_last = context.options.is_last and not any(r.has_window for r in reports)
    return _Plan(attempt, needs_durable, not fault, fault, is_last)


def _lack_of_space(
    placement: Placement, sizes: list[int], reports: list[_Report]
) -> str:
    for node, need in zip(placement.nodes, placement.bytes_by_node(sizes), strict=True):
        if need > (free := reports[node.ranks[0]].free):
            return (
                f"it takes {size_text(need)} on the node of rank {node.ranks[0]}, "
                f"which has {size_text(free)} free beside what it must keep. Give it a "
                "larger folder or more memory. `asyncckpt ls` shows what is there."
            )
    return ""


def _write(
    task: SaveTask,
    rendezvous: Rendezvous,
    share: Share,
    writer: ShardWriter,
    storage: LandingStorage,
    placement: Placement,
) -> Ack | None:
    """Return None if this rank's folder has failed."""
    ack, faults = None, storage.faults
    with rendezvous.heartbeat(), suppress(_Stopped):
        if placement.is_leader:
            with faults.catching():
                storage.lock()
        share.write_shards(writer, after_each=storage.stop_at_fault)
        storage.keeps = False
        ack = share.finish(writer)
    # After a fault, training may still be inside `save`, waiting for its window. The
    # callbacks run after that, so their files must not be waited for.
    late = task.context.options.late_files
    if late and not rendezvous.gather_and_decide(faults.first, _first_fault):
        assert ack
        task.status.stage = "storing the files of callbacks"
        ack.attachments = store_late_files(late, rendezvous, storage)
    return None if faults.first else ack


def _approve(
    rendezvous: Rendezvous,
    exchange: Exchange,
    landed: Landed,
    share: Share,
    ack: Ack | None,
) -> tuple[_Written, bytes | None]:
    """Return the verdict, and on rank 0 the manifest."""
    tier, written, encoded = landed.tier, None, None
    sent = rendezvous.gather((ack, tier.disk.first), tuple[Ack | None, str])
    if fault := _first_fault([fault for _, fault in sent]):
        written = _Written(fault)
    elif sent:
        assert share.union
        acks = [each for each, _ in sent]
        with rendezvous.heartbeat():
            manifest = commit.build_manifest(
                landed.attempt, share.staged, acks, share.union
            )
            follows = tier.descent.follows()
            encoded = encode_manifest(structs.replace(manifest, follows=follows))
            with tier.disk.catching():
                if len(landed.placement.nodes) > 1:
                    exchange.post(MANIFEST, _compressed(encoded))
        stall, is_finite = max(a.stall for a in acks), manifest.finite is not False
        written = _Written(tier.disk.first, stall, manifest.unequal, is_finite)
        if landed.attempt.identity != follows[-1]:  # else the save to the run warns
            commit.warn_if_unequal(landed.attempt, manifest.unequal)
            if not is_finite:
                tier.warn(f"Step {manifest.step} has NaN or infinity in its weights.")
    return rendezvous.decide(written, _Written), encoded


def _compressed(manifest: bytes) -> bytes:
    if len(data := zlib.compress(manifest, 1)) > _MOST_POSTED_BYTES:
        raise StorageError("its manifest is too large to send to the other nodes.")
    return data


def _first_fault(by_rank: Sequence[str]) -> str:
    for rank, fault in enumerate(by_rank):
        if fault:
            return f"on rank {rank}, {fault}" if len(by_rank) > 1 else fault
    return ""


def _report(rendezvous: Rendezvous, tier: Tier, fault: str, what: str) -> None:
    if fault:
        tier.placement = None  # A folder may have been swapped, so look again.
        if rendezvous.rank == 0:
            tier.warn(
                f"{what}: {fault.rstrip('.')}. Training and saves to the run go on."
            )
