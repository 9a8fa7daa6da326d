"""What a process keeps for one run's path, and each call that works on it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from asyncckpt import metrics
from asyncckpt.data import Batches, Positions
from asyncckpt.distributed.peers import Peers
from asyncckpt.errors import CheckpointError
from asyncckpt.interrupts import entry_point
from asyncckpt.load import pipeline as loading
from asyncckpt.load.checkpoint import Checkpoint
from asyncckpt.load.choice import LoadRequest
from asyncckpt.log import logger
from asyncckpt.runtime.ledger import Ledger
from asyncckpt.runtime.options import Options
from asyncckpt.runtime.outage_wait import waiting_out
from asyncckpt.runtime.schedule import Schedule
from asyncckpt.save import pipeline as saving
from asyncckpt.save.context import SaveContext, Saves
from asyncckpt.save.outage import Newest
from asyncckpt.save.pending import PendingSave, raise_first
from asyncckpt.save.task import refuse_inside_on_commit
from asyncckpt.staging.buffers import pool
from asyncckpt.state.hooks import Hooks
from asyncckpt.state.job import Job
from asyncckpt.state.sources import Source
from asyncckpt.storage import Location, Storage

if TYPE_CHECKING:
    from asyncckpt.runtime.process import Process

_T = TypeVar("_T")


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
        self._warmed_for = 0  # how many objects the source had then
        self._warned_of_hooks = self._warned_of_position = False
        self._storage: tuple[object, Storage] | None = None

    @property
    def metrics(self) -> metrics.Metrics:
        """The figures of the latest commit or load, and the run's own as of now."""
        if not (latest := self.saves.metrics):
            return {}
        newest = self.saves.outage.newest
        return latest | metrics.of_run(self.ledger.share_lost, newest and newest.age)

    @entry_point
    def save(
        self,
        source: Source,
        options: Options,
        step: int,
        metadata: Mapping[str, Any] | None,
    ) -> PendingSave:
        process, peers = self._process, self._begin_call(source, options)
        all_saves = [run.saves for run in process.runs.values()]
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
        try:
            with self.schedule.saving() as is_for_signal:
                if is_for_signal:
                    context.options = replace(options.save, is_last=True)
                task = saving.start(context, step, metadata)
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
            run.saves.join("load()", patience=math.inf if run is self else 0)
            run.saves.remove_fence()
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
            )
            try:
                loaded = loading.load(context)
            finally:
                history.spared.update(context.damaged)
                self._warmed_for = 0
                self.warm(source, options)
        self.ledger.meter.restart(time.monotonic())
        if request.is_own_run or self.saves.latest is None:
            outage.restart()
        if loaded is None:
            history.note_empty_run(context.seen)
            return None

        checkpoint = loaded.checkpoint
        folder = Location.parse(checkpoint.path)
        if loaded.is_full and self.location in (request.location, folder.parent):
            history.resume(loaded.lineage, checkpoint._origin.saved_as, context.seen)
        history.per_rank_names |= loaded.per_rank_names
        if folder.parent == self.location:
            history.note_load(folder.name)
            if loaded.is_full:
                age = time.time() - loaded.saved_at
                outage.newest = Newest(checkpoint.step, time.monotonic() - age)
        if not request.only:
            self.schedule.note(checkpoint.step)
        seconds = time.monotonic() - started
        self.saves.metrics = metrics.of_load(checkpoint.step, loaded.nbytes, seconds)
        if peers.rank == 0:
            metrics.log_load(self.saves.metrics, checkpoint.path)
            for note in loaded.notes:
                logger.warning("%s", note)
        return replace(checkpoint, metrics=self.saves.metrics)

    def batches(
        self, source: Source, loader: Iterable[_T], epochs: int | None
    ) -> Batches[_T]:
        is_first = self.positions.is_empty
        batches = self.positions.batches(loader, epochs, source.loaders)
        if is_first:
            self.ledger.meter.restart(time.monotonic())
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
    def join(self, call: str, *, patience: float = math.inf) -> None:
        self.saves.join(call, patience=patience, is_stall=True)

    @entry_point
    def make_way(self) -> None:
        """Wait for the outcome of the save in flight, as the next save would."""
        if task := self.saves.latest:
            task.await_outcome("The next save", is_stall=True)

    def raise_failures(self) -> None:
        raise_first(self.saves.unreported_failures(with_lost=True))

    @entry_point
    def close(self, options: Options, *, hurried: bool) -> None:
        """Wait, and give everything back. After an interrupt, call it again."""
        saves = self.saves
        # Signals stay caught until the commit: a second one must not cut it short.
        saves.join("close()", hurried=hurried)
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
        self.saves.join("The exit", hurried=hurried or self.saves.last_failed)
        self.saves.outage.health.stop()
        failures = self.saves.unreported_failures(with_lost=True)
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
