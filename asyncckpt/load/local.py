"""The local tier's part in a load: what the nodes hold, and which of it counts."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct

from asyncckpt.distributed import Rendezvous
from asyncckpt.errors import format_truncated
from asyncckpt.format.manifest import Manifest
from asyncckpt.format.names import Attempt
from asyncckpt.load.checkpoint import Checkpoint, checkpoint_of
from asyncckpt.load.sources.ours import Reader
from asyncckpt.load.sources.tier import TierReader
from asyncckpt.log import logger
from asyncckpt.storage import Storage
from asyncckpt.storage.catalog import Commit, Folder, newest_first
from asyncckpt.tier.choice import Candidate, Choice, Inventory, choose, parsed
from asyncckpt.tier.errors import TIER_ERRORS
from asyncckpt.tier.exchange import Exchange
from asyncckpt.tier.placement import Placement
from asyncckpt.tier.state import Tier


class RunsNewest(Struct, frozen=True):
    name: str  # of its folder
    saved_as: Attempt
    time: float | None  # of its commit; None if its manifest cannot be read


class _Report(Struct, frozen=True, array_like=True):
    nbytes: int  # that a save of this rank will take
    fault: str
    inventory: Inventory | None = None  # from a node's first rank, as is the next
    capacity: int | None = None


@dataclass
class LocalLoad:
    """What every rank knows of the tier during one load."""

    tier: Tier
    run: Storage
    placement: Placement
    newest: RunsNewest | None
    choice: Choice
    failures: dict[str, str] = field(default_factory=dict)  # the reason, by folder
    served: Candidate | None = None
    bytes_read: list[int] = field(default_factory=list)  # by all ranks, from each place

    def open(
        self, exchange: Exchange, candidate: Candidate
    ) -> tuple[TierReader, Checkpoint]:
        """A save that the run has too is known by its folder there, which lasts."""
        newest, run = self.newest, self.run
        assert newest
        open_reader = partial(
            TierReader, exchange, candidate, run, self.tier.folder.is_in_memory
        )
        if (
            newest.time is None
            or candidate.attempt.identity != newest.saved_as.identity
        ):
            reader = open_reader(None)
            commit = Commit(reader.folder, reader.manifest)
            return reader, checkpoint_of(self.tier.folder.storage, commit)
        folder, saved_as = Folder(newest.name, 0), newest.saved_as.folder
        open_twin = partial(Reader.open, run, folder, saved_as)
        reader = open_reader(open_twin)
        return reader, checkpoint_of(run, Commit(folder, reader.manifest), saved_as)

    def notes(self, step: int) -> list[str]:
        """Say which later steps were lost, for a load that went back to ``step``."""
        failures = self.failures | {
            name: f"Step {parsed(name).step} in the local tier has no sound manifest."
            for name in self.choice.unreadable
        }
        notes = [
            f"Passed over: {why}"
            for f, why in failures.items()
            if parsed(f).step > step
        ]
        if self.served and self.served.undrained:
            notes.append(
                f"The save of step {format_truncated(self.served.undrained)} never "
                "reached the run. The next local save goes there too."
            )
        return notes

    def finite_hint(self) -> str:
        """Name the checkpoint that was kept beside one with non-finite weights."""
        steps = [
            each.attempt.step for each in self.choice.candidates if each.is_complete
        ]
        return f" The local tier has a finite one: load({steps[0]})." if steps else ""

    def resume(self, saved_as: str) -> None:
        """Have the tier go on from ``saved_as``, the newest that could be loaded."""
        tier, served, newest = self.tier, self.served, self.newest
        if newest and (served or saved_as == newest.saved_as.folder):
            tier.start_over(newest.saved_as)
            tier.undrained = served.undrained if served else []
            tier.needs_durable = bool(tier.undrained) or newest.time is None
        tier.loaded = served.folder if served else None
        tier.passed_over = [*self.failures, *self.choice.unreadable]


def survey_tier(
    rendezvous: Rendezvous, tier: Tier, run: Storage, nbytes: int | None
) -> LocalLoad:
    """Find the local checkpoints that count, and delete those that never will again.

    ``nbytes`` is what a save of this rank will take, if the job is whole by now.
    """
    tier.disk.reset()
    placement, report = tier.find_nodes(rendezvous), None
    with rendezvous.heartbeat(), tier.disk.catching():
        if placement.is_leader and not tier.disk.first:
            folder = tier.folder
            held = [folder.look(each)[0] for each in folder.folders()]
            inventory = Inventory(held, folder.last_durable())
            report = _Report(nbytes or 0, "", inventory, sum(folder.free_and_used()))
    reports = rendezvous.gather(
        report or _Report(nbytes or 0, tier.disk.first), _Report
    )

    found = None
    if rendezvous.rank == 0:
        # The run is read last, so that it is no older than what a live job has written.
        with rendezvous.heartbeat():
            newest = _newest_in(run)
        leaders = (reports[node.ranks[0]] for node in placement.nodes)
        inventories = [leader.inventory or Inventory() for leader in leaders]
        choice = choose(inventories, newest.saved_as.identity if newest else None)
        tier.take_over(choice.highest)
        _tell(tier, reports, newest, choice, is_whole=nbytes is not None)
        found = newest, choice, any(each.fault for each in reports)
    schema = tuple[RunsNewest | None, Choice, bool]
    newest, choice, has_faults = rendezvous.decide(found, schema)
    if has_faults:
        # Such a rank counts as a node of its own, so a save must look again.
        tier.placement = None

    if newest is None:
        # A disk that is not mounted looks the same, so only a save deletes them.
        tier.passed_over = choice.stale
    elif placement.is_leader and not tier.disk.first:
        with rendezvous.heartbeat(), suppress(*TIER_ERRORS):  # The next landing warns.
            tier.folder.remove(choice.stale)
            tier.folder.note_durable(newest.saved_as.identity)
    return LocalLoad(tier, run, placement, newest, choice)


def _newest_in(run: Storage) -> RunsNewest | None:
    if not (commit := next(newest_first(run), None)):
        return None
    saved_as, time = commit.folder.saved_as, None
    if isinstance(manifest := commit.found, Manifest):
        saved_as, time = Attempt.parse(manifest.folder), manifest.time
    return RunsNewest(commit.folder.name, saved_as, time) if saved_as else None


def _tell(
    tier: Tier,
    reports: list[_Report],
    newest: RunsNewest | None,
    choice: Choice,
    *,
    is_whole: bool,
) -> None:
    if is_whole:
        tier.state_space([r.nbytes for r in reports], [r.capacity for r in reports])
    if faults := [(rank, r.fault) for rank, r in enumerate(reports) if r.fault]:
        logger.warning("Rank %d loads without its local folder: %s", *faults[0])
    last = newest.saved_as.step if newest else -1
    if later := [each.step for each in map(parsed, choice.stale) if each.step > last]:
        logger.warning(
            "Step %d in the local tier does not descend from the run's newest "
            "checkpoint, so it is not resumed. %s",
            max(later),
            f"The run was rolled back or carried on elsewhere, and is at step {last}."
            if newest
            else "The run was deleted or is not mounted, or it never had a commit.",
        )
