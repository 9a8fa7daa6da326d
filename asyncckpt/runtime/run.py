"""What a process keeps for one run's path, and each call that works on it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, TypeVar

from asyncckpt import metrics
from asyncckpt.data import Batches, Positions
from asyncckpt.distributed.peers import Peers
from asyncckpt.errors import CheckpointError
from asyncckpt.interrupts import entry_point
from asyncckpt.load import pipeline as loading
from asyncckpt.load.checkpoint import Checkpoint
from asyncckpt.load.choice import LoadRequest
from asyncckpt.load.local import LocalLoad
from asyncckpt.log import logger
from asyncckpt.runtime.ledger import Ledger
from asyncckpt.runtime.local import LocalSaves, settings_of
from asyncckpt.runtime.options import Options
from asyncckpt.runtime.outage_wait import waiting_out
from asyncckpt.runtime.schedule import Schedule
from asyncckpt.save import pipeline as saving
from asyncckpt.save.context import SaveContext, Saves
from asyncckpt.save.outage import Newest
from asyncckpt.save.pending import Failure, PendingSave, raise_first
from asyncckpt.save.task import refuse_inside_on_commit
from asyncckpt.staging.buffers import pool
from asyncckpt.state.hooks import Hooks
from asyncckpt.state.job import Job
from asyncckpt.state.sources import Source
from asyncckpt.storage import Location, Storage

if TYPE_CHECKING:
    from asyncckpt.runtime.process import Process

_T = TypeVar("_T")


class Due(Enum):
    """Which save ``maybe_save`` makes at a step."""

    NONE = auto()
    LOCAL = auto()
    DURABLE = auto()


class Run:
    def __init__(self, process: Process, location: Location) -> None:
        self._process, self.location = process, location
        self.saves = Saves(str(location))
        self.positions = Positions()
        self.ledger = Ledger(self.saves)
        self.schedule = Schedule(
            str(location),
            process.signals,
            process.peers,
            self.ledger,
            self.saves.outage,
        )
        self.local: LocalSaves | None = None
        self._warmed_for = 0  # how many objects the source had then
        self._warned_of_hooks = self._warned_of_position = False
        self._storage: tuple[object, Storage] | None = None

    @property
    def metrics(self) -> metrics.Metrics:
        """The figures of the latest commit or load, and the run's own as of now."""
        local, newest = self.local, self.saves.outage.newest
        latest = self.saves.metrics | (local.tier.metrics if local else {})
        if not latest:
            return {}
        lost = self.ledger.share_lost + (local.ledger.share_lost if local else 0.0)
        if newest and metrics.LOCAL_STEP in latest:
            latest |= metrics.of_tiers(latest[metrics.LOCAL_STEP], newest.step)
        return latest | metrics.of_run(min(lost, 1.0), newest and newest.age)

    @property
    def all_saves(self) -> list[Saves]:
        return [self.local.saves, self.saves] if self.local else [self.saves]

    def local_saves(self, options: Options) -> LocalSaves | None:
        """Checkpointers with equal options share one local tier."""
        if options.local is None:
            return None
        if self.local is None or self.local.settings != settings_of(options):
            new = LocalSaves(self._process, self.location, self.saves, options)
            if self.local:
                self.join("Another local tier")
                self.local.schedule.stop()
            self.local = new
        return self.local

    @entry_point
    def due(self, step: int, options: Options) -> Due:
        """Call it once at each update boundary. All ranks get the same answer."""
        local, is_local, error = self.local_saves(options), False, None
        try:
            is_local = bool(
                local and local.schedule.is_due(step, options.for_local_saves)
            )
        except CheckpointError as cause:  # Both schedules must count every boundary.
            error = cause
        if self.schedule.is_due(step, options):
            return Due.DURABLE
        if error:
            raise error
        if local and is_local:
            return Due.DURABLE if local.needs_durable() else Due.LOCAL
        return Due.NONE

    @entry_point
    def save(
        self,
        source: Source,
        options: Options,
        step: int,
        metadata: Mapping[str, Any] | None,
        *,
        is_local_only: bool = False,
    ) -> PendingSave:
        process, peers = self._process, self._begin_call(source, options)
        local = self.local_saves(options)
        all_saves = [saves for run in process.runs.values() for saves in run.all_saves]
        for saves in all_saves:  # A burst of interrupts may have left one unstarted.
            if saves.latest:
                saves.latest.start()
        if peers.rank == 0:
            self._warn_if_read_elsewhere(source)
        context = SaveContext(
            source,
            self.positions,
            self.storage(options),
            peers,
            options.timeouts(peers),
            options.save,
            self.saves,
            all_saves,
            process.partial_loads,
        )
        if local:
            context.tier, context.other_saves = local.tier, local.saves
        elif self.local:  # No local checkpoint would name this save, so none counts.
            self.local.await_landings()
            self.local.tier.start_over()
        if local and is_local_only:
            context.saves, context.other_saves = local.saves, self.saves
            context.options, context.is_local_only = options.for_local_saves.save, True
        try:
            with (
                local.schedule.saving() if local else nullcontext(),
                nullcontext()
                if is_local_only
                else self.schedule.saving() as is_for_signal,
            ):
                if is_for_signal:
                    context.options = replace(options.save, is_last=True)
                    if local:
                        local.tier.hurry()
                task = saving.start(context, step, metadata)
                if local:
                    local.schedule.note(task.step)
                    local.tier.undrained = []  # The first save after those is durable.
                if not is_local_only:
                    self.schedule.note(task.step)
        finally:
            if process.is_exiting:  # as in an `atexit` function: nothing else will wait
                process.drain()
        # Only now, so that ranks stay in step whichever of them saw the error before.
        raise_first(task.earlier_failures)
        return PendingSave(task.step, task.outcome)

    @entry_point
    def load(
        self, source: Source, options: Options, request: LoadRequest
    ) -> Checkpoint | None:
        peers, history = self._begin_call(source, options), self.saves.history
        for run in list(self._process.runs.values()):
            # Any of them may still be copying what we will overwrite. An outage of
            # another run's store must not hold this load up.
            for saves in run.all_saves:
                saves.join("load()", give_up_after=math.inf if run is self else 0)
                saves.remove_fence()
        local = self.local_saves(options)
        started, own = time.monotonic(), self.storage(options)
        storage, outage = (
            request.storage or own.for_reading(request.location),
            self.saves.outage,
        )
        with waiting_out(storage, options.save.max_outage) as storage:
            context = loading.LoadContext(
                request,
                source,
                self.positions,
                storage,
                own.watched(storage.traffic),
                history.lineage,
                peers,
                options.timeouts(peers),
                self._process.partial_loads,
                options.save.run_hooks,
                options.take_files,
                options.save.host_memory,
                local.tier if local else None,
            )
            try:
                loaded = loading.load(context)
            finally:
                history.spared.update(context.damaged)
                self._warmed_for = 0
                self.warm(source, options)
        self._restart_meters()
        if request.is_own_run or self.saves.latest is None:
            outage.restart()
        if loaded is None:
            history.note_empty_run(context.seen)
            if self.local:
                self.local.tier.start_over()
            return None

        checkpoint = loaded.checkpoint
        folder = Location.parse(checkpoint.path)
        if loaded.is_full and self.location in (request.location, folder.parent):
            saved_as = checkpoint._origin.saved_as
            history.resume(loaded.lineage, saved_as, context.seen, loaded.abandoned)
            if self.local:
                self.local.tier.start_over()
            if context.local and request.falls_back:
                context.local.resume(saved_as)
        history.per_rank_names |= loaded.per_rank_names
        if folder.parent == self.location:
            history.note_load(folder.name)
            if loaded.is_full:
                age = time.time() - loaded.saved_at
                outage.newest = Newest(checkpoint.step, time.monotonic() - age)
        if not request.only:
            self.schedule.note(checkpoint.step)
            if local:
                local.schedule.note(checkpoint.step)
        seconds = time.monotonic() - started
        figures = metrics.of_load(checkpoint.step, loaded.nbytes, seconds)
        if context.local:
            figures |= self._note_local_load(context.local, loaded)
        self.saves.metrics = figures
        if peers.rank == 0:
            if options.logs_load:
                metrics.log_load(self.saves.metrics, checkpoint.path)
            for note in loaded.notes:
                logger.warning("%s", note)
        return replace(checkpoint, metrics=self.saves.metrics)

    def _note_local_load(
        self, local: LocalLoad, loaded: loading.Loaded
    ) -> dict[str, float]:
        """Go on from the run's newest where the load took a later, local checkpoint."""
        step, newest = loaded.checkpoint.step, local.newest
        if not (local.served and newest):
            return metrics.of_sources(0, 0, loaded.nbytes)
        if loaded.is_full:
            age = time.time() - (newest.time or loaded.saved_at)
            self.saves.history.note_load(newest.name)
            self.saves.outage.newest = Newest(
                newest.saved_as.step, time.monotonic() - age
            )
            local.tier.metrics = {metrics.LOCAL_STEP: step}
            # Or a job that fails more often than `every` would never save to the run.
            if step > newest.saved_as.step:
                self.schedule.note(step, age)
        tiers = metrics.of_tiers(step, newest.saved_as.step)
        return metrics.of_sources(*local.bytes_read) | tiers

    def _restart_meters(self) -> None:
        self.ledger.meter.restart(now := time.monotonic())
        if self.local:
            self.local.ledger.meter.restart(now)

    def batches(
        self, source: Source, loader: Iterable[_T], epochs: int | None
    ) -> Batches[_T]:
        is_first = self.positions.is_empty
        batches = self.positions.batches(loader, epochs, source.loaders)
        if is_first:
            self._restart_meters()
            self._warn_if_loaded_elsewhere(loader)
        return batches

    @entry_point
    def warm(self, source: Source, options: Options) -> None:
        """Prepare the buffer in the background, if the source has gained objects."""
        if self.saves.latest is None and self._warmed_for != (count := source.count()):
            self._warmed_for = count
            try:
                peers = self._peers(options)
                job = Job(source, self.positions, peers.rank, peers.ranks)
                job.note_launch()
                saving.warm(job, self.saves, options.save)
            except Exception as error:  # too early, or the first save will explain it
                logger.debug("No buffer was prepared: %r", error)

    @entry_point
    def join(self, call: str, *, give_up_after: float = math.inf) -> None:
        for saves in self.all_saves:
            saves.join(call, give_up_after=give_up_after, is_stall=True)

    @entry_point
    def make_way(self) -> None:
        """Wait for the outcome of the save in flight, as the next save would."""
        if task := self.saves.latest:
            task.await_outcome("The next save", is_stall=True)

    def raise_failures(self) -> None:
        raise_first(self._unreported_failures())

    def _unreported_failures(self) -> list[Failure]:
        found = (saves.unreported_failures(with_lost=True) for saves in self.all_saves)
        return [failure for failures in found for failure in failures]

    @entry_point
    def close(self, options: Options, *, hurried: bool) -> None:
        """Wait, and give everything back. After an interrupt, call it again."""
        saves = self.saves
        # Signals stay caught until the commit: a second one must not cut it short.
        for each in self.all_saves:
            each.join("close()", hurried=hurried)
        if local := self.local:
            local.report_end()
            local.schedule.stop()
            local.saves.remove_fence()
            local.saves.latest = None
            local.tier.close()
        if options.every or options.needs_trigger:
            self.schedule.stop()
        saves.outage.health.stop()
        saves.outage.restart()
        saves.remove_fence()
        self.storage(options).close()
        saves.latest, saves.history.is_closed, self._warmed_for = None, True, 0
        pool.stop_warming()
        pool.clear()

    @entry_point
    def drain(self, *, hurried: bool) -> list[CheckpointError]:
        """Let all threads end. Return the errors that nobody has seen."""
        self.schedule.stop_trigger()
        self.schedule.warn_if_unanswered()
        if self.local:
            self.local.schedule.stop_trigger()
        hurried |= any(saves.last_failed for saves in self.all_saves)
        for saves in self.all_saves:
            saves.join("The exit", hurried=hurried)
        if self.local:
            self.local.report_end()
        self.saves.outage.health.stop()
        failures = self._unreported_failures()
        for failure in failures:
            failure.raised = True
        return [failure.error for failure in failures]

    def storage(self, options: Options) -> Storage:
        """Checkpointers with equal options share connections and credentials."""
        given, timeout = options.storage_options, options.timeout
        if self._storage is None or self._storage[0] != (given, timeout):
            storage = Storage(self.location, given, timeout=timeout)
            self._storage = (given and dict(given), timeout), storage
        return self._storage[1]

    def _peers(self, options: Options) -> Peers:
        return self._process.peers.find(options.process_group, options.timeout)

    def _begin_call(self, source: Source, options: Options) -> Peers:
        refuse_inside_on_commit()
        source.check_process_group()
        peers, hooks = self._peers(options), Hooks(source.accelerator)
        is_ignored = (hooks.on_save or hooks.on_load) and not options.save.run_hooks
        if is_ignored and peers.rank == 0 and not self._warned_of_hooks:
            self._warned_of_hooks = True
            logger.warning(
                "The Accelerator has save_state or load_state pre-hooks, which are not "
                "run. Pass run_hooks=True to run them and keep the files they write."
            )
        return peers

    # A data position is never taken from another path. The job may have begun its next
    # phase on the same loader, and a resume would then skip data in silence.

    def _warn_if_read_elsewhere(self, source: Source) -> None:
        if self._warned_of_position or self.positions.has_loader:
            return
        for other in list(self._process.runs.values()):
            if other.positions.reads(source.loaders):
                self._warned_of_position = True
                logger.warning(
                    "Saves to %s do not hold the data position of batches() on the "
                    "checkpointer of %s, since each path has its own. To keep a "
                    "checkpoint in a second place, copy its folder from on_commit.",
                    self.location,
                    other.location,
                )
                return

    def _warn_if_loaded_elsewhere(self, loader: object) -> None:
        for other in list(self._process.runs.values()):
            if other.positions.awaits(loader):
                logger.warning(
                    "This loader starts from its first epoch. A position for data of "
                    "its length was loaded, but by the checkpointer of %s. If you "
                    "meant to go on from there, pass that checkpoint's path to load on "
                    "the checkpointer of %s.",
                    other.location,
                    self.location,
                )
                return
