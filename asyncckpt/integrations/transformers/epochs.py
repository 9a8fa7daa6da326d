"""Feeds ``Trainer``'s epochs from ``batches``, which a resumed run repeats exactly.

Trainer's own skip finds the same samples, but not the same random draws in a collator
or a worker, and it loses its place in a stream after the first epoch.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec import Struct, structs
from transformers.trainer_utils import has_length

from asyncckpt.integrations.interface import Handle, loader_sizes


class Batching(Struct, frozen=True):
    """How a launch cuts its data into updates."""

    samples: int | None  # in the dataset
    global_batch: int  # the samples in one update, over all ranks
    is_measured: bool  # on the loader, and not only worked out from the arguments


class Position(Struct):
    """Where the training loop is in its data."""

    shape: list[int]  # The position is valid only while this is unchanged.
    epoch: int
    round: int  # the epoch as `batches` counts it
    taken: int = 0
    spent: bool = False  # the loader has no further batch
    over: bool = False  # the epoch's callbacks and evaluation have run

    @property
    def start(self) -> tuple[int, int]:
        """The epoch that a resumed run enters, and the batches that it skips."""
        return (self.epoch + 1, 0) if self.over else (self.epoch, self.taken)


def shape_of(trainer: Any, loader: Any) -> list[int]:
    return [
        len(loader) if has_length(loader) else -1,
        trainer.args.world_size,
        trainer._train_batch_size,
        trainer.args.gradient_accumulation_steps,
    ]


def batching_of(trainer: Any, loader: Any) -> Batching:
    samples, batch = loader_sizes(loader)
    if batch is None:
        total = trainer.get_total_train_batch_size(trainer.args)
        return Batching(samples, total, is_measured=False)
    total = batch * trainer.args.gradient_accumulation_steps
    return Batching(samples, total, is_measured=True)


def refitted(position: Position, shape: list[int]) -> Position:
    """The same place in batches of another size, which make the same updates."""
    length, accumulation = shape[0], shape[-1]
    updates = -(-position.taken // position.shape[-1])
    taken = updates * accumulation
    if length >= 0:
        taken = min(taken, length)  # An epoch's last update may be short.
    return structs.replace(position, shape=shape, taken=taken)


class Epoch:
    """Stands in for the loader during one epoch, and moves ``position``."""

    def __init__(self, checkpointer: Handle, loader: Any, position: Position) -> None:
        self._checkpointer, self._loader = checkpointer, loader
        self._position = position

    def __iter__(self) -> Iterator[Any]:
        position = self._position
        for batch in self._checkpointer.batches(self._loader, position.round + 1):
            position.taken += 1
            position.spent = self._loader.end_of_dataloader
            yield batch
        position.spent = True

    def skip(self, count: int) -> None:
        """Read the epoch's first batches, so that later saves hold the position."""
        self._loader.set_epoch(self._position.epoch)
        for _ in islice(self, count):
            pass

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def enter_epoch(
    checkpointer: Handle,
    loader: Any,
    last: Position | None,
    fresh: Position,
) -> Position:
    """Bring ``batches`` from ``last`` to the beginning of the epoch of ``fresh``."""
    if last and last.spent:
        # Trainer never reads to the loader's end, which must happen before its
        # `set_epoch`.
        next(checkpointer.batches(loader, last.round + 1), None)
        fresh.round = last.round + 1
    else:
        checkpointer.forget_position()
    return fresh
