"""Committed checkpoints, for any Python process. Only reading imports torch."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from asyncckpt.errors import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    MismatchError,
    format_truncated,
    whole_number,
)
from asyncckpt.format.best import Best
from asyncckpt.format.pieces import TensorInfo
from asyncckpt.format.renames import split_rank
from asyncckpt.format.values import decode_metadata
from asyncckpt.load import choice
from asyncckpt.load.best import open_best
from asyncckpt.load.sources.base import CheckpointSource
from asyncckpt.load.sources.reopen import reopen
from asyncckpt.load.verify import verify
from asyncckpt.log import logger
from asyncckpt.storage import Location, Storage
from asyncckpt.storage.catalog import Commit, Folder, damaged, map_commits

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint lies, and the name that it was saved under."""

    storage: Storage
    folder: Folder
    saved_as: str


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint. Get one from a save, a load or ``open_checkpoint``.

    Its methods block, and involve no other rank.
    """

    step: int
    path: str
    """Its folder: a plain path when local, else a URL."""
    metadata: dict[str, Any] = field(compare=False, repr=False)
    nbytes: int
    """The size of its tensors."""
    world_size: int
    """How many ranks saved it."""
    metrics: dict[str, float] = field(compare=False, repr=False)
    """The figures of the save or load that returned it, for ``accelerator.log``."""
    notes: tuple[str, ...] = field(compare=False, repr=False)
    """What the load that returned it passed over or could not carry over."""
    _origin: Origin = field(compare=False, repr=False)

    def names(self) -> list[str]:
        """The names of its tensors. A tied one appears under each of its names."""
        return list(self._reader.saved.tensors)

    def read(self, name: str) -> Tensor:
        """The whole tensor, checked, on the CPU. ``name@3`` is rank 3's own copy."""
        from asyncckpt.load.transfer import read_whole, require_memory

        with self._reader.naming_damage():
            tensor = self._find(name)
            require_memory(tensor.nbytes, name)
            return read_whole(self._reader, [tensor])[0]

    def _find(self, name: str) -> TensorInfo:
        saved = self._reader.saved
        tensor = saved.tensors.get(name) if isinstance(name, str) else None
        if tensor and saved.is_bound_to_ranks(tensor):
            raise MismatchError(
                f"Each rank stored a {tensor.name} of its own, so there is no whole "
                f"one. It loads only in the layout that saved it "
                f"({saved.manifest.strategy} on {self.world_size} ranks). For one "
                f"rank's, read '{name}@{saved.holders(tensor)[0]}'."
            )
        stem, rank = split_rank(str(name))
        if not tensor and rank is not None and rank < self.world_size:
            tensor = saved.copy_of(stem, rank) if saved.has_held(rank, stem) else None
        if tensor is None:
            alike = [other for other in self.names() if str(name) in other]
            hint = (
                f"Did you mean {format_truncated(alike, 3)}?"
                if alike
                else "See names()."
            )
            raise CheckpointNotFoundError(f"{self.path} has no tensor {name!r}. {hint}")
        return tensor

    def read_state(self, name: str) -> Any:
        """What a saved object's ``state_dict`` returned, with whole tensors on the CPU.

        It is the first rank's, and ``name@3`` is rank 3's. Of an optimizer it is only
        the ``param_groups``. Several parts give a list.
        """
        from asyncckpt.load.object_state import read_state

        with self._reader.naming_damage():
            return read_state(self._reader, name)

    def verify(self) -> None:
        """Read every byte anew. Raise ``DamagedCheckpointError`` if one is wrong."""
        reader = reader_of(self)
        with reader.naming_damage():
            for note in verify(reader):
                logger.warning("%s", note)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_reader"}

    @cached_property
    def _reader(self) -> CheckpointSource:
        return reader_of(self)


def reader_of(checkpoint: Checkpoint) -> CheckpointSource:
    origin = checkpoint._origin
    return reopen(origin.storage, origin.folder, origin.saved_as)


def checkpoint_of(storage: Storage, commit: Commit, saved_as: str = "") -> Checkpoint:
    manifest = commit.manifest
    try:
        metadata = decode_metadata(manifest.metadata)
    except DamagedCheckpointError as error:
        raise damaged(storage, commit.folder, error) from None
    return Checkpoint(
        step=manifest.step,
        path=str(storage.location / commit.folder.name),
        metadata=metadata,
        nbytes=manifest.nbytes,
        world_size=manifest.world_size,
        metrics={},
        notes=(),
        _origin=Origin(storage, commit.folder, saved_as or manifest.folder),
    )


def list_checkpoints(
    path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> list[Checkpoint]:
    """The committed checkpoints of a run, oldest commit first.

    One whose manifest is damaged is left out, with a warning.
    """
    return checkpoints_in(Storage(Location.parse(path), storage_options))


def checkpoints_in(storage: Storage) -> list[Checkpoint]:
    def listed(commit: Commit) -> Checkpoint | None:
        try:
            return checkpoint_of(storage, commit)
        except DamagedCheckpointError as error:
            logger.warning("%s It is not listed.", error)
            return None

    return map_commits(storage, listed)


def open_checkpoint(
    path: str | os.PathLike[str],
    step: int | Literal["best"] | Best | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Checkpoint:
    """The checkpoint at ``path``, or the run's newest, or that of ``step``.

    ``"best"`` is the best by the rule that the run was saved with, and a ``Best`` is
    a rule of your own. It may be another tool's.
    """
    return open_in(Storage(Location.parse(path), storage_options), step)


def open_in(storage: Storage, step: object) -> Checkpoint:
    source = open_step(storage, step)
    return checkpoint_of(source.storage, Commit(source.folder, source.manifest))


def open_step(storage: Storage, step: object) -> CheckpointSource:
    """Open what the ``step`` of `open_checkpoint` means."""
    if isinstance(step, Best):
        return open_best(storage, step)
    if isinstance(step, str) and step == "best":
        return open_best(storage)
    name = "step, if not 'best',"
    return choice.open_source(
        storage, None if step is None else whole_number(step, name)
    )
