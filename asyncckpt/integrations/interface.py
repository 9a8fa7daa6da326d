"""All that an integration may use of the internals. The import check enforces that.

The rest comes from the public ``asyncckpt`` package. Nothing here is public.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import torch

from asyncckpt import rng
from asyncckpt.checkpointer import AsyncCheckpointer
from asyncckpt.data import settings
from asyncckpt.data.driven import DrivenLoader
from asyncckpt.data.loaders import LoaderView
from asyncckpt.errors import (
    CheckpointNotFoundError,
    OutageError,
    UnsupportedStateError,
    format_truncated,
)
from asyncckpt.format import values
from asyncckpt.format.attachments import program_files
from asyncckpt.format.best import Best, score
from asyncckpt.interrupts import finishes_cleanup
from asyncckpt.load.checkpoint import Checkpoint, checkpoints_in, open_in
from asyncckpt.load.fitting.models import LEFT_OUT
from asyncckpt.load.fitting.restoration import NO_POSITION
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.files import Files
from asyncckpt.load.sources.foreign import ForeignSource
from asyncckpt.load.sources.ours import Reader, fetch_attachments
from asyncckpt.load.sources.state_dicts import unwrapped_key
from asyncckpt.load.sources.tier import TierReader
from asyncckpt.log import logger
from asyncckpt.runtime.outage_wait import waiting_out
from asyncckpt.runtime.run import Due
from asyncckpt.runtime.signals import signals_of
from asyncckpt.save.attachments import LateFiles, Listing
from asyncckpt.save.pending import PendingSave
from asyncckpt.state.credentials import is_secret_key, without_secrets
from asyncckpt.state.digest import digest_of
from asyncckpt.state.job import Job
from asyncckpt.state.launch import without_anneal_func
from asyncckpt.state.sources import ExactMapping
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import newest_first

__all__ = [
    "LEFT_OUT",
    "NO_POSITION",
    "DrivenLoader",
    "Due",
    "ExactMapping",
    "Handle",
    "Listing",
    "Location",
    "SavedFiles",
    "digest_of",
    "format_truncated",
    "has_failed",
    "is_secret_key",
    "is_storable",
    "loader_settings",
    "loader_sizes",
    "logger",
    "restore_loader_settings",
    "rng",
    "sampler_name",
    "score",
    "signals_of",
    "unwrapped_key",
    "without_anneal_func",
    "without_secrets",
]
_FETCH_BYTES = 64 << 20


class SavedFiles:
    """A checkpoint in mid-load, before the vote, with the files that it carries."""

    def __init__(self, reader: CheckpointSource) -> None:
        self._reader = reader
        self.step = reader.manifest.step
        self.components = list(reader.manifest.components)
        self.has_files = bool(program_files(reader.manifest))
        self.is_local = isinstance(reader, TierReader)
        #: Its own folder, if another tool wrote it.
        self.foreign: Location | None = None
        if isinstance(reader, ForeignSource):
            self.foreign = reader.place

    def is_of(self, checkpoint: Checkpoint) -> bool:
        return checkpoint._origin.saved_as == self._reader.manifest.folder

    def fetch(self, rank: int, folder: str) -> None:
        """Write the files into ``folder``, checked."""
        if isinstance(self._reader, Reader):
            fetch_attachments(self._reader, rank, folder)

    def fetch_foreign(self, folder: Path, is_wanted: Callable[[str], bool]) -> None:
        """Copy the wanted files and folders of another tool's checkpoint."""
        files = Files(self._reader.storage, self._reader.folder.name)
        for name in filter(is_wanted, files.entries):
            _fetch(files, name, folder / name)


def _fetch(files: Files, name: str, target: Path) -> None:
    if files.has_folder(name):
        inner = files.inside(name)
        target.mkdir()
        for child in inner.entries:
            _fetch(inner, child, target / child)
        return
    blob = files.blob(name)
    with target.open("wb") as out:
        for start in range(0, blob.size, _FETCH_BYTES):
            data = memoryview(bytearray(min(_FETCH_BYTES, blob.size - start)))
            files.storage.read_into(blob.file, start, data)
            out.write(data)


def is_storable(value: object) -> bool:
    """Whether a ``state_dict`` may hold ``value``."""
    try:
        values.encode(value, "value", lambda *_: 0)
    except UnsupportedStateError:
        return False
    return True


def has_failed(pending: PendingSave) -> bool:
    """It does not wait, and leaves the error to be raised as usual."""
    return _error_of(pending) is not None


def _error_of(pending: PendingSave) -> object:
    return getattr(pending._outcome.value, "error", None)


def loader_sizes(loader: object) -> tuple[int | None, int | None]:
    """The samples in its dataset, and in one batch over all ranks, where known."""
    view = LoaderView(loader)
    return view.shape()["samples"], view.samples_in_batch()


def loader_settings(loader: object) -> Mapping[str, bytes | int]:
    """The generators, seeds and epoch counters in its parts."""
    return settings.capture(LoaderView(loader).parts())


def restore_loader_settings(loader: object, saved: Mapping[str, bytes | int]) -> None:
    settings.apply(LoaderView(loader).parts(), saved)


def sampler_name(loader: object) -> str:
    """The class of its innermost sampler, or "" if it shows none."""
    return LoaderView(loader).shape()["sampler"]


class Handle(AsyncCheckpointer):
    """Also saves and loads the files of a trainer's subclasses and callbacks.

    A commit waits for ``on_save`` to return. In case ``on_save`` waits for the commit,
    every call that may block runs ``before_waiting`` first.
    """

    def __init__(
        self, *args: Any, before_waiting: Callable[[], None], **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._before_waiting = before_waiting

    def saving_files(self, files: LateFiles) -> Self:
        save = replace(self._options.save, late_files=files)
        self._options = replace(self._options, save=save)
        return self

    def as_last(self, is_last: bool) -> Self:
        """Say whether the coming save ends the job, so that it waits out an outage."""
        save = replace(self._options.save, is_last=is_last)
        self._options = replace(self._options, save=save)
        return self

    def logging_loads(self, is_logged: bool) -> Self:
        """Say whether the coming load gets its line. Its notes are always logged."""
        self._options = replace(self._options, logs_load=is_logged)
        return self

    def loading_files(self, take: Callable[[SavedFiles], None]) -> Self:
        self._options = replace(
            self._options, take_files=lambda reader: take(SavedFiles(reader))
        )
        return self

    @finishes_cleanup
    def has_commit(self, path: str | None = None) -> bool:
        """Whether the run, or ``path``, has a checkpoint of ours, sound or not."""
        try:
            with self._reading(path) as storage:
                return next(newest_first(storage), None) is not None
        except CheckpointNotFoundError:
            return False

    @finishes_cleanup
    def names_in(self, folder: str = "") -> list[str]:
        """List a folder in the run's."""
        with self._reading() as storage:
            return [entry.name for entry in storage.list(folder)]

    @finishes_cleanup
    def steps(self) -> list[int]:
        """The steps of the run's checkpoints."""
        with self._reading() as storage:
            return [checkpoint.step for checkpoint in checkpoints_in(storage)]

    @finishes_cleanup
    def open(
        self, path: str | None, step: int | str | Best | None = None
    ) -> Checkpoint:
        """As ``open_checkpoint``, by default in the run."""
        with self._reading(path) as storage:
            return open_in(storage, step)

    @finishes_cleanup
    def imported_objects(self, path: str | None) -> list[str] | None:
        """Name what a checkpoint holds, if it is another tool's or a copy of one."""
        with self._reading(path) as storage:
            manifest = open_in(storage, None)._reader.manifest
        return list(manifest.components) if manifest.is_imported else None

    @contextmanager
    def _reading(self, path: str | None = None) -> Iterator[Storage]:
        """Storage that waits out an outage, as a load does."""
        storage = self._run.storage(self._options)
        if path is not None:
            storage = storage.for_reading(Location.parse(path))
        with waiting_out(storage, self._options.save.max_outage) as patient:
            yield patient

    def expect_late_metric(self) -> None:
        """Leave it to the caller to warn that no save has ``keep_best``'s metric."""
        self._run.saves.history.warned_of_metric = True

    def forget_position(self) -> None:
        """Have every loader start from its first epoch."""
        self._run.positions.forget()

    def drive(self, loaders: list[Any], device: torch.device) -> list[DrivenLoader]:
        """Follow loaders whose epochs the trainer begins and ends."""
        return self._run.positions.drive(loaders, device)

    def live_tensors(self) -> list[torch.Tensor]:
        """This rank's weights, buffers and optimizer state."""
        peers = self._run._peers(self._options)
        job = Job(self._source, self._run.positions, peers.rank, peers.ranks)
        weights = (each for param in job.params for each in (param.data, param.live))
        return [*{id(each): each for each in weights}.values(), *job.optimizer_state]

    def give_position(self, loader: object) -> bool:
        """Fit the loaded position to ``loader``. Returns whether there was one."""
        return self._run.positions.give_to(loader)

    @property
    def timeout(self) -> float:
        return self._options.timeout

    def due(self, step: int) -> Due:
        """Which save ``maybe_save`` would make. The caller must make it."""
        return self._run.due(step, self._options)

    @property
    def lacks_resumed_step(self) -> bool:
        """Whether it resumed past a save that the run lacks, and has made none."""
        return bool((local := self._run.local) and local.tier.undrained)

    def save_locally(self, step: int, *, metadata: Mapping[str, Any]) -> None:
        self._before_waiting()
        self._run.save(self._source, self._options, step, metadata, is_local_only=True)

    def join(self) -> None:
        """Block until no save is in flight, and raise none of their errors."""
        self._before_waiting()
        self._run.join("The next save", give_up_after=0)

    def was_lost(self, pending: PendingSave) -> bool:
        """Wait as the next save would. Return whether an outage ended ``pending``."""
        if not (self._options.save.max_outage or self._options.local):
            return False
        self._before_waiting()
        self._run.make_way()
        return isinstance(_error_of(pending), OutageError)

    def save(self, *args: Any, **kwargs: Any) -> PendingSave:
        self._before_waiting()
        return super().save(*args, **kwargs)

    def load(self, *args: Any, **kwargs: Any) -> Checkpoint | None:
        self._before_waiting()
        return super().load(*args, **kwargs)

    def wait(self) -> None:
        self._before_waiting()
        super().wait()

    def close(self) -> None:
        self._before_waiting()
        super().close()
