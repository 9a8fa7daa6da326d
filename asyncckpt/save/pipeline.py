"""One save, from the call to the deletion of old checkpoints, in the order it runs.

`start` runs on the training thread, and is the stall. `_finish` runs on a thread of its
own, which begins while the state is still being copied.

Every rank goes through the same rounds of one `Rendezvous`, so an error on any
rank fails the save on all. With a local tier, `landing.py` comes between steps 7 and 8.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from numbers import Number
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from asyncckpt import metrics
from asyncckpt.distributed import Rendezvous
from asyncckpt.errors import (
    CommitUnknownError,
    RankError,
    StorageError,
    UsageError,
    as_checkpoint_error,
    whole_number,
)
from asyncckpt.format.manifest import encode_manifest
from asyncckpt.format.names import MANIFEST, Attempt
from asyncckpt.format.values import decode_metadata, encode_metadata
from asyncckpt.interrupts import always, entry_point
from asyncckpt.load.checkpoint import Checkpoint, Origin
from asyncckpt.log import logger
from asyncckpt.save import commit, prune
from asyncckpt.save.attachments import store_late_files
from asyncckpt.save.context import SaveContext, SaveOptions, Saves
from asyncckpt.save.drain import Drain
from asyncckpt.save.history import History
from asyncckpt.save.joining import agree_on_share
from asyncckpt.save.landing import land
from asyncckpt.save.memory import make_stager, warn_of_shortage
from asyncckpt.save.task import SaveTask
from asyncckpt.save.write import Ack, ShardWriter, Share, Staged
from asyncckpt.staging import host_memory
from asyncckpt.staging.buffers import pool
from asyncckpt.state.capture import capture, expected_state
from asyncckpt.state.exports import describe_job
from asyncckpt.state.hooks import Hooks
from asyncckpt.state.job import Fence, Job, expected_bytes
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Folder, find_folders
from asyncckpt.storage.for_save import Deletable, SaveStorage
from asyncckpt.threads import collector_paused

_PRUNING = "deleting old checkpoints"


class Committed(Struct, frozen=True):
    """What every rank learns of a commit. The times are the slowest rank's."""

    attempt: Attempt
    nbytes: int
    metadata: bytes
    stall: float
    waited: float
    unequal: list[str]
    copied: int = 0  # bytes that the store took from an earlier checkpoint
    rank_0_is_gone: bool = False


def warm(job: Job, saves: Saves, options: SaveOptions) -> None:
    """Do ahead of the first save what would otherwise add to its stall."""
    nbytes, per_rank = expected_bytes(job), saves.history.per_rank_names
    state = expected_state(job, overlap=options.overlap, per_rank_names=per_rank)
    plan = saves.planner.ahead(state, job.layout.rank) if state else None
    pool.warm(min(nbytes, options.host_memory or nbytes), job.device, then=plan)
    describe_job(job)


def start(
    context: SaveContext, step: int, metadata: Mapping[str, Any] | None
) -> SaveTask:
    """Take a snapshot, and start the thread that writes it.

    The thread starts even if the snapshot fails or is interrupted. It then only tells
    the other ranks, which would otherwise wait for this rank's files.
    """
    task = SaveTask(context, _finish)
    with always(task.end_call):
        try:
            task.step = whole_number(step, "step")
            _take_snapshot(task, _freeze(metadata, context.options))
        except BaseException as error:
            if task.is_handed_over:  # by a signal handler, which then raised this
                raise
            task.failure.error = failed = as_checkpoint_error(error)
            logger.error("[rank %d] save(%r) failed: %s", task.rank, step, failed)
            if isinstance(error, Exception):
                raise failed from failed.__cause__
            raise
    return task


def _take_snapshot(task: SaveTask, metadata: bytes) -> None:
    context, saves, options = task.context, task.context.saves, task.context.options

    # 1. Wait for the save before, whose buffer this one reuses.
    waited, other = 0.0, context.other_saves and context.other_saves.latest
    if other and other.holds_up_tier:
        other.await_landing(f"save({task.step})")
        waited = time.monotonic() - task.started
    if saves.latest and not saves.latest.outcome.known.is_set():
        saves.latest.await_outcome(f"save({task.step})")
        waited = time.monotonic() - task.started
    saves.remove_fence()
    saves.outage.begin_save(options.max_outage, context.storage.timeout)
    task.earlier_failures = saves.recheck_failures()
    if other and other.holds_up_tier:
        # That save needs the buffer until the run has its files, which may take long.
        task.is_left_out = task.is_handed_over = True
        return

    # 2. Let the program's hooks write their files.
    if options.run_hooks and (hooks := Hooks(context.source.accelerator)).on_save:
        task.scratch = tempfile.mkdtemp(prefix="asyncckpt-")
        hooks.save(task.scratch)

    with collector_paused():
        # 3. List the live tensors as pieces, and freeze the Python values.
        job = Job(context.source, context.positions, task.rank, context.peers.ranks)
        context.partial_loads.refuse_save(job)
        if not context.is_local_only:
            saves.history.note_models(job.roots)
        per_rank = saves.history.per_rank_names
        state = capture(job, overlap=options.overlap, per_rank_names=per_rank)

        # 4. Plan this rank's files, take host memory for them, and begin to copy.
        plan, is_fenced = saves.planner.plan(state, task.rank), bool(state.watched)
        wanted = min(plan.buffer_bytes, options.host_memory or plan.buffer_bytes)
        _make_room(context, wanted)
        timeout = max(context.timeouts.arrival, context.timeouts.silence)
        stager, plan, shortage = make_stager(
            state, plan, saves.planner, wanted, timeout
        )
        task.stager = stager
        stager.start()

        # With overlap the copy outlasts the call, so the next step must wait for it.
        if is_fenced:
            saves.fence = Fence(job)
            saves.fence.install(entry_point(partial(task.fence, stager)))
        del job  # now, or the collector would first scan all that it lists

    # 5. Copy the rest while the first files are written. A window waits for those.
    task.hand_over(
        Staged(
            task.step,
            metadata,
            plan,
            stager,
            task.scratch,
            waited,
            shortage,
            task.status,
            keep_best=options.retention.best,
            abandoned=saves.history.abandoned,
        )
    )


def _make_room(context: SaveContext, wanted: int) -> None:
    """Wait for saves to other paths, if this one needs the memory that they hold."""
    held = sum(saves.staging_bytes for saves in context.all_saves)
    if held and pool.idle_bytes < wanted:
        limit = context.options.host_memory
        if (limit and held + wanted > limit) or not host_memory.has_memory(wanted):
            for saves in context.all_saves:
                saves.join("A save to another path", give_up_after=0)


def _finish(task: SaveTask) -> None:
    context, options, staged = task.context, task.context.options, task.staged
    monitor, history, checkpoint = task.monitor, context.saves.history, None
    try:
        # 6. Begin the background's copies, and wait for the save before to prune.
        error = None if staged or task.is_left_out else task.call_error()
        call = task.call
        if staged:
            staged.stager.fill_ahead()
        monitor.start()
        if staged:
            try:
                stager = staged.stager
                stager.replicas.complete(context.timeouts.arrival)
                sets = history.sets(staged.plan, stager.state, task.rank)
                holdings = sets.holdings(stager.replicas.hashes)
                call = replace(call, payload=holdings)
            except Exception as cause:
                error = as_checkpoint_error(cause)
        if not context.tier:  # A landing does not wait for the run's store.
            task.await_previous_prune()

        rendezvous = Rendezvous(context.peers, call, context.timeouts)
        with rendezvous, monitor.watching(rendezvous), ExitStack() as cleanup:
            # 7. Check that every rank has made the same call.
            task.status.stage = "checking that all ranks have called it"
            with task.turn_to_arrive():
                rendezvous.arrive()
            if error:
                raise error
            drain = _land(task, rendezvous, cleanup) if context.tier else None
            if not context.is_local_only:
                checkpoint = _save_to_run(task, rendezvous, drain)
    except BaseException as failure:
        checkpoint = None
        task.fail(failure)

    # 15. Call on_commit, in the order of the saves.
    task.let_next_save_begin()
    if checkpoint and task.rank == 0 and options.on_commit:
        task.call_on_commit(checkpoint)


def _land(task: SaveTask, rendezvous: Rendezvous, cleanup: ExitStack) -> Drain | None:
    try:
        landed = land(task, rendezvous, cleanup)
    except BaseException as error:
        rendezvous.fail(error)  # first, since the clean-up may be slow
        raise
    if task.context.is_local_only:
        cleanup.close()
    task.end_landing(has_landed=landed.is_in_tier)
    if task.context.is_local_only:
        return None
    with rendezvous.heartbeat():
        task.await_previous_prune()
    exchange = landed.tier.exchange(rendezvous, landed.placement, is_drain=True)
    return Drain(landed, rendezvous, cleanup.enter_context(exchange))


def _save_to_run(
    task: SaveTask, rendezvous: Rendezvous, drain: Drain | None
) -> Checkpoint:
    context, options, status = task.context, task.context.options, task.status
    storage, history = task.monitor.storage, context.saves.history
    assert task.staged
    if options.max_outage:
        task.monitor.sit_out_outages(context.saves.outage)

    # 8 to 12.
    committed = write_and_commit(
        rendezvous, storage, history, task.staged, options, drain
    )
    seconds, status.slowest_stall = time.monotonic() - task.started, committed.stall
    if drain:
        with rendezvous.heartbeat():
            drain.note_commit()

    # 13. Report the checkpoint. From here on `result()` and `save` go ahead.
    checkpoint = _checkpoint_of(context, committed, seconds)
    if task.rank == 0:
        metrics.log_save(checkpoint.metrics, checkpoint.path, committed.copied)
        if options.on_commit:
            history.in_use.add(committed.attempt.folder)
    if not (prunes := task.rank == 0 and options.retention.deletes):
        status.end()
    task.succeed(checkpoint)

    # 14. Delete what retention no longer keeps.
    status.stage = _PRUNING
    if prunes:
        with rendezvous.heartbeat():
            task.await_previous_on_commit()
            status.stage = _PRUNING
            prune.prune(storage, options.retention, history, committed.attempt)
    if not committed.rank_0_is_gone:
        with suppress(RankError):  # the commit stands, and the next one prunes
            rendezvous.broadcast(None)
    return checkpoint


def write_and_commit(
    rendezvous: Rendezvous,
    run_storage: Storage,
    history: History,
    staged: Staged,
    options: SaveOptions,
    drain: Drain | None = None,
) -> Committed:
    # 8. Rank 0 names the folder, and tells the others.
    status, landed, named = staged.status, drain and drain.landed, None
    status.stage = "choosing its folder"
    if rendezvous.rank == 0:
        if None in rendezvous.payloads:  # That rank has failed, so wait for its error.
            rendezvous.gather(None)
        with rendezvous.heartbeat():
            new = landed.attempt if landed else commit.new_attempt(history, staged)
            folders = find_folders(run_storage)
            attempt = commit.name_attempt(run_storage, history, folders, new)
            deletable = prune.find_deletable(
                run_storage, options.retention, history, attempt, folders
            )
            history.is_pruned = False
            run_storage.check_can_commit()
            named = attempt, deletable
    attempt, deletable = rendezvous.broadcast(named, tuple[Attempt, list[Deletable]])
    if history.seen:
        history.seen.settled.add(attempt.folder)

    # 9. If ranks hold different tensors, they agree on one list, and who stores what.
    share = (landed and landed.share) or agree_on_share(rendezvous, history, staged)

    with SaveStorage(run_storage, attempt, deletable) as storage:
        # 10. Each rank writes its shards, its index, and the files of its hooks.
        status.stage = "writing its files"
        try:
            with (
                rendezvous.heartbeat(),
                commit.blaming_rival(run_storage, history, attempt),
            ):
                if rendezvous.rank == 0:
                    storage.lock()
                ack = write_share(share, storage, history, drain)
            if late := options.late_files:
                status.stage = "storing the files of callbacks"
                if drain and drain.landed.is_in_tier:
                    with rendezvous.heartbeat():
                        ack.attachments = drain.upload_attachments(storage)
                else:
                    ack.attachments = store_late_files(late, rendezvous, storage)
        except BaseException as error:
            rendezvous.fail(error)  # first, since the clean-up may be slow
            storage.discard_written()
            raise
        status.stage = "committing"
        try:
            committed, acks = _commit(rendezvous, storage, history, share, ack)
        except CommitUnknownError:
            history.spared.add(attempt.folder)
            raise
        except (StorageError, UsageError) as error:
            rendezvous.fail(error)
            storage.discard_written()
            raise

    history.note_commit(attempt, ack.files.fingerprint)
    history.per_rank_names |= frozenset(committed.unequal)
    if rendezvous.rank == 0:
        commit.warn_if_unequal(attempt, committed.unequal)
        if not history.warned_of_memory:
            history.warned_of_memory = warn_of_shortage([a.shortage for a in acks])
        with rendezvous.heartbeat():
            commit.warn_if_non_finite(run_storage, history, attempt, acks)
    return committed


def write_share(
    share: Share, storage: SaveStorage, history: History, drain: Drain | None
) -> Ack:
    writer = ShardWriter(storage, share.rank, history.earlier)
    share.write_shards(writer)  # first, since training may be waiting for these
    share.release(in_use=storage.abandoned)
    if drain:
        drain.upload(writer)
    return share.finish(writer)


def _commit(
    rendezvous: Rendezvous,
    storage: SaveStorage,
    history: History,
    share: Share,
    ack: Ack,
) -> tuple[Committed, list[Ack]]:
    attempt, staged, union, approved = storage.attempt, share.staged, share.union, None
    try:
        # 11. Rank 0 checks every rank's acknowledgement, and approves the commit.
        acks, approval = rendezvous.gather(ack, Ack), None
        if rendezvous.rank == 0:
            assert union
            with rendezvous.heartbeat():
                manifest = commit.build_manifest(attempt, staged, acks, union)
                encoded = encode_manifest(manifest)
                folders = commit.refuse_if_overtaken(storage, history, attempt)
                with commit.blaming_rival(storage, history, attempt):
                    commit.check_visible(storage, attempt.folder, acks)
                    commit.check_listed(storage, attempt, folders)
            stall, waited = max(a.stall for a in acks), max(a.waited for a in acks)
            approval = Committed(
                attempt,
                manifest.nbytes,
                staged.metadata,
                stall,
                waited,
                manifest.unequal,
                sum(each.files.copied for each in acks),
            )
        approved = rendezvous.decide(approval, Committed)

        # 12. Rank 0 writes the manifest. That is the commit.
        if rendezvous.rank == 0:
            with rendezvous.heartbeat():
                with commit.blaming_rival(storage, history, attempt):
                    storage.commit(f"{attempt.folder}/{MANIFEST}", encoded)
                commit.confirm_commit(storage, history, attempt, acks)
        rendezvous.broadcast(None)
        return approved, acks
    except RankError as error:
        # Rank 0 has this rank's acknowledgement, so it may have committed and died.
        if rendezvous.rank and (found := commit.find_manifest(storage, attempt)):
            summary = found.nbytes, bytes(found.metadata), ack.stall, ack.waited
            return Committed(attempt, *summary, found.unequal, rank_0_is_gone=True), []
        # A failure that came before the approval rules a commit out.
        if approved is None and (rendezvous.has_failed or rendezvous.rank == 0):
            raise
        raise CommitUnknownError(
            f"{error} Step {attempt.step} may or may not have been committed."
        ) from None


def _freeze(metadata: Mapping[str, Any] | None, options: SaveOptions) -> bytes:
    frozen = encode_metadata(metadata)
    if best := options.retention.best:
        value = decode_metadata(frozen).get(best.metric)
        if not isinstance(value, Number | None):
            raise UsageError(
                f"metadata[{best.metric!r}] must be a number, since keep_best ranks by "
                f"it, not a {type(value).__name__}."
            )
    return frozen


def _checkpoint_of(context: SaveContext, done: Committed, seconds: float) -> Checkpoint:
    attempt, storage = done.attempt, context.storage
    return Checkpoint(
        step=attempt.step,
        path=str(storage.location / attempt.folder),
        metadata=decode_metadata(done.metadata),
        nbytes=done.nbytes,
        world_size=context.peers.size,
        metrics=metrics.of_save(
            attempt.step, done.nbytes, done.stall, done.waited, seconds
        ),
        notes=(),
        _origin=Origin(storage, Folder(attempt.folder, attempt.serial), attempt.folder),
    )
