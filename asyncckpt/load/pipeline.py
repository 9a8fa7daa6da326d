"""One load, from the choice of a checkpoint to the restored job, in the order it runs.

Every rank goes through the same rounds of one `Rendezvous`. Nothing live changes until
all ranks have checked every byte that they need, and have voted.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from msgspec import Struct

from asyncckpt.data import Positions
from asyncckpt.distributed import Call, Rendezvous, Timeouts
from asyncckpt.distributed.peers import Peers
from asyncckpt.errors import (
    CheckpointError,
    DamagedCheckpointError,
    HostMemoryError,
    as_checkpoint_error,
    format_truncated,
    printable,
)
from asyncckpt.format.attachments import program_files
from asyncckpt.load import choice
from asyncckpt.load.checkpoint import Checkpoint, checkpoint_of
from asyncckpt.load.choice import LoadRequest
from asyncckpt.load.fitting import ImportedRestoration
from asyncckpt.load.fitting.hub import plan_empty_buffers
from asyncckpt.load.local import LocalLoad, survey_tier
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.crcs import PartialCrcs, join_crcs, unchecked_notes
from asyncckpt.load.sources.foreign import FOREIGN, ForeignSource
from asyncckpt.load.sources.ours import Reader, fetch_attachments
from asyncckpt.load.sources.reopen import reopen
from asyncckpt.load.sources.tier import TierReader
from asyncckpt.load.transfer import IN_PLACE_HINT, StagedLoad, free_address_space
from asyncckpt.log import logger
from asyncckpt.staging.buffers import pool
from asyncckpt.state.hooks import Hooks
from asyncckpt.state.job import Job, PartialLoads, expected_bytes
from asyncckpt.state.restore import Restoration
from asyncckpt.state.restore.stored import Claims, join_claims
from asyncckpt.state.sources import Source
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import CheckpointGone, Commit, Folder
from asyncckpt.storage.rivals import KnownFolders, survey_before_load
from asyncckpt.threads import collector_paused, short_turns
from asyncckpt.tier.state import Tier

_MOST_NOTES = 50


@dataclass
class LoadContext:
    """All that one call of ``load`` works with."""

    request: LoadRequest
    source: Source
    positions: Positions
    storage: Storage  # of what is loaded
    run: Storage  # of the job's own run, which may be the same
    lineage: str | None  # the job's own
    peers: Peers
    timeouts: Timeouts
    partial_loads: PartialLoads
    run_hooks: bool
    take_files: Callable[[CheckpointSource], None] | None  # an integration's hook
    host_memory: int | None
    tier: Tier | None
    # The load fills in the rest, even if it fails or finds nothing.
    damaged: dict[str, str] = field(default_factory=dict)  # the reason, by folder
    seen: KnownFolders | None = None  # on rank 0, if it loads from its own run
    local: LocalLoad | None = None  # if the tier had a part in it


@dataclass
class Loaded:
    checkpoint: Checkpoint
    lineage: str
    is_full: bool
    notes: list[str]
    nbytes: int  # that were restored
    per_rank_names: frozenset[str]  # what a later save should store for each rank
    saved_at: float  # by the wall clock of the job that committed it
    abandoned: list[str]  # as its manifest lists them


@dataclass
class _Checked:
    """A checkpoint that this rank has read and checked, and can now apply."""

    reader: CheckpointSource
    checkpoint: Checkpoint
    restoration: Restoration
    staged: StagedLoad
    hook_files: str | None = None


@dataclass
class _Attempt:
    """The load of one checkpoint."""

    context: LoadContext
    job: Job
    place: Location
    open: Callable[[], tuple[CheckpointSource, Checkpoint]]
    finite_hint: str = ""  # for a note, if its weights turn out not to be finite
    damage: str = ""

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as error:
            self.damage = str(error)
        except CheckpointError:
            raise
        except Exception as error:  # This proves no damage, so there is no fallback.
            cause = as_checkpoint_error(error)
            hint = IN_PLACE_HINT if isinstance(cause, HostMemoryError) else ""
            raise type(cause)(
                f"Cannot load {self.place}, so nothing was changed. {cause}{hint}"
            ) from error


class _Vote(Struct):
    damage: str
    claims: Claims | None = None
    crcs: PartialCrcs | None = None
    notes: list[str] = []


def load(context: LoadContext) -> Loaded | None:
    """Return None only if the run holds no committed checkpoint."""
    request, peers, damaged = context.request, context.peers, context.damaged
    call = Call(str(request), (peers.collectives_so_far(), -1))
    with Rendezvous(peers, call, context.timeouts) as rendezvous:
        # 1. Check that every rank has made the same call, and find its live objects.
        rendezvous.arrive()
        with rendezvous.heartbeat():
            job = Job(context.source, context.positions, peers.rank, peers.ranks)
            pool.stop_warming()
            if peers.rank == 0:  # before the choice, so that no commit goes unseen
                context.seen = survey_before_load(context.run, request.location)
        tier = context.tier if request.is_own_run and not request.best else None
        if tier and (loaded := _load_locally(context, tier, job, rendezvous)):
            return loaded
        storage = context.storage
        commits = choice.candidates(storage, request, context.lineage, damaged)

        while True:
            # 2. Rank 0 picks a checkpoint, newest first, and tells the others.
            commit = None
            with short_turns(), collector_paused():
                if peers.rank == 0:
                    with rendezvous.heartbeat():
                        commit = next(commits, None)
                picked = rendezvous.broadcast(
                    commit and choice.summary(commit, storage)
                )
            if not picked:
                break
            name, saved_as, damage = picked
            if not damage:
                opener = partial(_open, storage, name, saved_as, commit)
                attempt = _Attempt(context, job, storage.location / name, opener)
                loaded, damage = _try(attempt, rendezvous)
                if loaded:
                    return loaded

            damaged[name] = damage
            if not (request.falls_back and name) or saved_as.startswith(FOREIGN):
                raise DamagedCheckpointError(damage)
            if peers.rank == 0:
                logger.warning("%s Trying the one before it.", damage)
        if damaged:
            raise DamagedCheckpointError(
                f"Every checkpoint in {context.storage.location} is damaged, so "
                "nothing was loaded. Restore one from a copy, or choose another path "
                "to start afresh.\n" + format_truncated(damaged.values(), 5, "\n")
            )
    return None


def _load_locally(
    context: LoadContext, tier: Tier, job: Job, rendezvous: Rendezvous
) -> Loaded | None:
    """Try the local checkpoints that descend from the run's newest, latest first."""
    step, nbytes = context.request.step, None
    if not context.request.only:
        nbytes = expected_bytes(job)
    with short_turns(), collector_paused():
        local = context.local = survey_tier(rendezvous, tier, context.run, nbytes)
    wanted = [c for c in local.choice.candidates if step in (None, c.attempt.step)]
    if not wanted:
        return None
    hint = local.finite_hint()
    with tier.exchange(rendezvous, local.placement) as exchange:
        for candidate in wanted:
            local.served, place = candidate, tier.folder.location / candidate.folder
            opener = partial(local.open, exchange, candidate)
            attempt = _Attempt(context, job, place, opener, hint)
            loaded, damage = _try(attempt, rendezvous)
            if loaded:
                return loaded
            local.served, local.failures[candidate.folder] = None, damage
    return None


def _open(
    storage: Storage, name: str, saved_as: str, commit: Commit | ForeignSource | None
) -> tuple[CheckpointSource, Checkpoint]:
    """Rank 0 has the ``commit``, and need not read it again."""
    folder = Folder(name, serial=0)  # The serial is not known, or needed.
    reader: CheckpointSource
    if isinstance(commit, Commit):
        reader = Reader(storage, folder, commit.manifest)
    else:
        try:
            reader = commit or reopen(storage, folder, saved_as)
        except CheckpointGone as error:
            if storage.is_bucket:
                raise
            raise CheckpointGone(
                f"{error} Rank 0 has found it. So it may also lie on that node's "
                "private disk, and must then be moved to a shared filesystem or a "
                "bucket."
            ) from None
    return reader, checkpoint_of(storage, Commit(folder, reader.manifest))


def _try(attempt: _Attempt, rendezvous: Rendezvous) -> tuple[Loaded | None, str]:
    """Load one checkpoint. If a rank finds damage, change nothing and return that."""
    context, job = attempt.context, attempt.job
    # The plan's many small objects would set off a full collection.
    with short_turns(), collector_paused(), ExitStack() as cleanup:
        unstepped = job.unstepped_optimizers()
        cleanup.callback(_clear_state, unstepped)
        checked, damage = _check(attempt, rendezvous, cleanup)
        if damage:
            return None, damage
        assert checked
        unstepped.clear()
        with context.partial_loads.overwriting(job, context.request.only):
            return _apply(context, rendezvous, checked), ""  # 9 and 10.


def _check(
    attempt: _Attempt, rendezvous: Rendezvous, cleanup: ExitStack
) -> tuple[_Checked | None, str]:
    """Read and check all that this rank needs, and change nothing live.

    Returns that, or else the damage that some rank has found.
    """
    context, job = attempt.context, attempt.job
    request, claims = context.request, None
    with rendezvous.heartbeat(), attempt.noting_damage():
        # 3. Read the manifest, and find the tensors that this rank has a place for.
        reader, checkpoint = attempt.open()
        manifest = reader.manifest
        with reader.naming_damage():
            free_address_space(manifest.nbytes)
            asked = request.only, request.strict, request.renames
            restoration = (
                ImportedRestoration(job, reader, *asked)
                if manifest.is_imported
                else Restoration(job, reader.saved, *asked)
            )
            claims = restoration.claims

    # 4. Join those of all ranks, since a stage cannot tell alone what is left over.
    votes = rendezvous.gather(_Vote(attempt.damage, claims), _Vote)
    joined = rendezvous.decide(_joined(votes) if votes else None, _Vote)
    if joined.claims is None:
        return None, joined.damage

    checked = None
    with rendezvous.heartbeat(), attempt.noting_damage(), reader.naming_damage():
        # 5. Match the tensors to the live objects by name, which gives the read items.
        restoration.plan(joined.claims)

        # 6. Read the byte ranges that hold those items, and check their hashes.
        staged = StagedLoad(
            reader, restoration.items, expected_bytes(job), context.host_memory
        )
        cleanup.callback(staged.release)
        staged.read_and_check(
            partial(plan_empty_buffers, restoration, is_imported=manifest.is_imported)
        )
        hook_files = _fetch_files(context, reader, restoration.notes, cleanup)

        # 7. Decode the Python values, which may still show a mismatch.
        if rendezvous.rank == 0 and manifest.finite is False:
            commit = Commit(reader.folder, manifest)
            note = choice.non_finite_note(context.storage, commit, context.run)
            restoration.notes.insert(0, note + attempt.finite_hint)
        restoration.prepare()
        checked = _Checked(reader, checkpoint, restoration, staged, hook_files)

    # 8. Vote. Damage on any rank rules the checkpoint out on all, and so does a CRC
    # that fails once the ranks' parts of it are put together.
    votes = rendezvous.gather(_Vote(attempt.damage, crcs=reader.partial_crcs()), _Vote)
    verdict = rendezvous.decide(
        _verdict(attempt, reader, votes) if votes else None, _Vote
    )
    restoration.notes.extend(verdict.notes)
    return checked, verdict.damage


def _apply(context: LoadContext, rendezvous: Rendezvous, checked: _Checked) -> Loaded:
    restoration, manifest = checked.restoration, checked.reader.manifest

    # 9. Run the load hooks, and copy the checked bytes into the live tensors.
    with rendezvous.heartbeat():
        if checked.hook_files:
            Hooks(context.source.accelerator).load(checked.hook_files)
        restoration.begin()
        checked.staged.copy_to_live_tensors()

    # 10. Give each object its state. That may run collectives, which a rank that has
    # failed would never join, so first make sure that none has.
    rendezvous.gather_and_decide("", _first)
    with rendezvous.heartbeat():
        restoration.finish()
    notes = rendezvous.gather_and_decide(restoration.notes, _merged)
    if local := context.local:
        if isinstance(reader := checked.reader, TierReader):
            local.bytes_read = rendezvous.gather_and_decide(reader.bytes_read, _sums)
        notes = [*local.notes(manifest.step), *notes]

    nbytes = manifest.nbytes
    if context.request.only:
        tensors = {item.tensor.name: item.tensor for item in restoration.items}
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
    passed_over = [f"Passed over: {why}" for why in context.damaged.values()]
    checkpoint = replace(checked.checkpoint, notes=(*passed_over, *notes))
    buffers = (tensor.name for tensor in manifest.tensors if tensor.kind == "buffer")
    per_rank = frozenset((*buffers, *manifest.unequal))
    # Another tool's checkpoint has no lineage to go on with.
    is_full = restoration.is_full and isinstance(checked.reader, Reader)
    return Loaded(
        checkpoint,
        manifest.lineage,
        is_full,
        notes,
        nbytes,
        per_rank,
        manifest.time,
        manifest.abandoned or [],
    )


def _fetch_files(
    context: LoadContext, reader: CheckpointSource, notes: list[str], cleanup: ExitStack
) -> str | None:
    """Fetch the files that save hooks wrote. Return their folder if hooks need it."""
    files, is_whole = reader.manifest.attachments, not context.request.only
    if files and not program_files(reader.manifest):
        files = None  # only a Trainer's tokenizer
    has_hooks = context.run_hooks and Hooks(context.source.accelerator).on_load
    if context.take_files:
        context.take_files(reader)
    elif is_whole and has_hooks and files is not None:
        assert isinstance(reader, Reader)
        folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="asyncckpt-"))
        fetch_attachments(reader, context.peers.rank, folder)
        return folder
    elif is_whole and has_hooks and reader.manifest.is_imported:
        notes.append("The load hooks did not run, since another tool saved this.")
    elif is_whole and has_hooks:
        notes.append("The load hooks did not run, since no save hook had.")
    elif is_whole and files:
        notes.append(
            "The files that save hooks wrote were not used. Register a load hook and "
            "pass run_hooks=True."
        )
    return None


def _clear_state(optimizers: list[Any]) -> None:
    for optimizer in optimizers:
        optimizer.state.clear()


def _joined(votes: list[_Vote]) -> _Vote:
    if damage := _first([vote.damage for vote in votes]):
        return _Vote(damage)
    return _Vote("", join_claims([vote.claims for vote in votes if vote.claims]))


def _verdict(attempt: _Attempt, reader: CheckpointSource, votes: list[_Vote]) -> _Vote:
    if damage := _first([vote.damage for vote in votes]):
        return _Vote(damage)
    with attempt.noting_damage(), reader.naming_damage():
        unchecked = join_crcs(vote.crcs for vote in votes if vote.crcs)
        return _Vote("", notes=unchecked_notes(unchecked))
    return _Vote(attempt.damage)


def _first(votes: list[str]) -> str:
    return next(filter(None, votes), "")


def _sums(by_rank: list[list[int]]) -> list[int]:
    return [sum(column) for column in zip(*by_rank, strict=True)]


def _merged(notes: list[list[str]]) -> list[str]:
    distinct = dict.fromkeys(note for of_rank in notes for note in of_rank)
    return [printable(note) for note in list(distinct)[:_MOST_NOTES]]
