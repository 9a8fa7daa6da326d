"""The public class. It only wires the other parts together."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar

from asyncckpt.data import Batches
from asyncckpt.errors import UsageError, flag_of, seconds_of, whole_number
from asyncckpt.format.best import Best
from asyncckpt.load.checkpoint import Checkpoint
from asyncckpt.runtime.options import (
    LocalTier,
    Options,
    host_memory_of,
    interval_of,
    request_of,
    retention_of,
)
from asyncckpt.runtime.process import process
from asyncckpt.runtime.run import Due, Run
from asyncckpt.runtime.signals import signals_of
from asyncckpt.save.context import SaveOptions
from asyncckpt.save.pending import PendingSave
from asyncckpt.save.task import refuse_inside_on_commit
from asyncckpt.state.sources import Source
from asyncckpt.storage import Location

if TYPE_CHECKING:
    from accelerate import Accelerator
    from torch.distributed import ProcessGroup

_T = TypeVar("_T")


class AsyncCheckpointer:
    """Saves a training job in the background, and resumes it.

    An instance is only a handle. The save in flight, its error and the data position
    belong to the process and the path, so ``AsyncCheckpointer(accelerator).save(step)``
    is a complete use. Building one involves no other rank and no storage.

    Args:
        source: An ``Accelerator``, before or after ``prepare``; or a mapping of names
            to modules, optimizers and other objects with a ``state_dict``. A value may
            be a list of parts, such as a rank's pipeline stages.
        path: The run's folder or fsspec URL. By default ``async-checkpoints`` in the
            accelerator's ``project_dir``, or else in the working folder.
        storage_options: For the fsspec filesystem, such as an endpoint or credentials.
        process_group: The ranks that checkpoint together. By default, all.
        keep_last: Keep this many of the newest checkpoints. A checkpoint stays if any
            ``keep_`` option keeps it. Without any, nothing is deleted.
        keep_every: Keep those whose step is a multiple of this.
        keep_best: Keep the best by a number in ``metadata``.
        every: How often ``maybe_save`` saves: in steps, as a ``timedelta``, or as
            the share of training time that saves may cost, such as ``"2%"``.
        preemption_signals: After one of these reaches any rank, ``maybe_save`` saves
            on all, and ``preempted`` turns true.
        overlap: Copy the state beside the next forward and backward pass. Until its
            next step, nothing but the optimizer may change weights or moments.
        host_memory: The most that a rank holds for staging, in bytes or as text such
            as ``"8GiB"``. A larger share passes through a window of that size, and
            training waits for all but its last part. By default, what fits.
        timeout: Seconds that storage or another rank may go without progress.
        arrival_timeout: Seconds for every rank to make the same call. By default 80%
            of the process group's timeout.
        max_outage: Train on through a store that is down, and raise only once nothing
            has committed for this long. ``load`` waits as long for it.
        local: A ``LocalTier``. ``maybe_save`` then also saves often to the nodes' own
            memory or disks, and ``load`` resumes from there if it can.
        run_hooks: Run the accelerator's ``save_state`` and ``load_state`` pre-hooks.
        on_commit: Called with each new ``Checkpoint``, on rank 0, in the background.
    """

    def __init__(
        self,
        source: Accelerator | Mapping[str, Any],
        path: str | os.PathLike[str] | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
        process_group: ProcessGroup | None = None,
        keep_last: int | None = None,
        keep_every: int | None = None,
        keep_best: Best | None = None,
        every: int | timedelta | str | None = None,
        preemption_signals: Iterable[int | str] = (),
        overlap: bool = False,
        host_memory: int | str | None = None,
        timeout: float = 300.0,
        arrival_timeout: float | None = None,
        max_outage: timedelta | float | None = None,
        local: LocalTier | None = None,
        run_hooks: bool = False,
        on_commit: Callable[[Checkpoint], object] | None = None,
    ) -> None:
        self._source = Source(source)
        if arrival_timeout is not None:
            arrival_timeout = seconds_of(arrival_timeout, "arrival_timeout")
        if max_outage is not None:
            max_outage = seconds_of(max_outage, "max_outage")
        self._options = Options(
            storage_options,
            process_group,
            SaveOptions(
                retention_of(keep_last, keep_every, keep_best),
                flag_of(overlap, "overlap"),
                flag_of(run_hooks, "run_hooks"),
                on_commit,
                host_memory_of(host_memory),
                max_outage=max_outage,
            ),
            interval_of(every),
            signals_of(preemption_signals),
            seconds_of(timeout, "timeout"),
            arrival_timeout,
        ).with_tier(local)
        if path is None:  # not `checkpoints`, inside which accelerate deletes
            path = os.path.join(self._source.project_dir or "", "async-checkpoints")
        self._location = Location.parse(path)
        self._run.storage(self._options)  # a missing extra shows now, not hours later
        self._run.local_saves(self._options)  # as does a folder that is not ours
        self._run.schedule.listen(self._options)
        self._run.warm(self._source, self._options)

    @property
    def _run(self) -> Run:
        # Looked up each time: a forked child must not wait for its parent's save.
        return process.run_at(self._location)

    @property
    def path(self) -> str:
        """The run's folder: an absolute path when local, else a URL."""
        return str(self._location)

    @property
    def metrics(self) -> dict[str, float]:
        """The figures of the latest commit or load, for ``accelerator.log``.

        The share of time lost and the newest checkpoint's age are as of now.
        """
        return self._run.metrics

    @property
    def preempted(self) -> bool:
        """Whether ``maybe_save`` has saved for a signal. It is equal on all ranks."""
        return self._run.schedule.preempted

    def save(
        self, step: int, *, metadata: Mapping[str, Any] | None = None
    ) -> PendingSave:
        """Snapshot the state and return. Call it on every rank, between updates.

        It first waits for the save before. If that failed and nobody has seen the
        error, it starts this save and then raises that. Rank 0's ``metadata`` is kept.
        """
        return self._run.save(self._source, self._options, step, metadata)

    def maybe_save(
        self, step: int, *, metadata: Mapping[str, Any] | None = None
    ) -> PendingSave | None:
        """Save if ``every`` is due or a signal came. Call it on all ranks, each step.

        An ordinary step involves no other rank. Within an accumulation it does nothing.
        A save that is due by time or share is put off while another is in flight.
        For a save that is only for the local tier, it returns ``None`` too.
        """
        run, source, options = self._run, self._source, self._options
        if not (options.every or options.needs_trigger or options.local):
            raise UsageError(
                "maybe_save would never save. Give the checkpointer every=, local= or "
                "preemption_signals=, or call save."
            )
        refuse_inside_on_commit()
        step = whole_number(step, "step")
        run.warm(source, options)
        if source.members().is_accumulating():
            return None
        if (due := run.due(step, options)) is Due.LOCAL:
            run.save(source, options, step, metadata, is_local_only=True)
        return self.save(step, metadata=metadata) if due is Due.DURABLE else None

    def load(
        self,
        which: int | str | os.PathLike[str] | Best | Checkpoint | None = None,
        *,
        only: Iterable[str] | None = None,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
    ) -> Checkpoint | None:
        """Restore a checkpoint. Call it on every rank, after ``prepare``. It blocks.

        Nothing changes until all ranks have checked every byte that they need. It
        returns ``None`` only if the run holds no committed checkpoint.

        Args:
            which: Nothing for the newest sound one; a step; ``"best"``, by
                ``keep_best``, or a ``Best``; or the path of any run or checkpoint.
            only: The objects to restore, such as ``["model"]``. By default, all.
            strict: If false, load what fits and report the rest in ``notes``.
            rename: Prefixes of the checkpoint's parameter names, each with this job's,
                such as ``{"layers.2": "layers.0"}``. It may differ from rank to rank.
        """
        request = request_of(which, only, strict, rename, self._location, self._options)
        return self._run.load(self._source, self._options, request)

    def batches(self, loader: Iterable[_T], epochs: int | None = None) -> Batches[_T]:
        """The loader's batches from the saved position on. Saves record the position.

        ``epochs`` is the run's total; ``None`` means the rest of the current epoch.
        The result's ``epoch`` tells which one it is in.
        """
        self._run.warm(self._source, self._options)
        return self._run.batches(self._source, loader, epochs)

    def wait(self) -> None:
        """Block until the save in flight is committed and old ones are pruned.

        It raises any error that nobody has seen yet. One rank alone may call it.
        """
        self._run.join("wait()")
        self._run.raise_failures()

    def close(self) -> None:
        """``wait``, and give back the buffer, connections and signal handlers."""
        self._run.close(self._options, hurried=False)
        self._run.raise_failures()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: object
    ) -> None:
        if error is None:
            self.close()
        else:  # A save's error must not hide this one. It stays for later, or for exit.
            is_failure = not isinstance(error, SystemExit) or bool(error.code)
            self._run.close(self._options, hurried=is_failure)
