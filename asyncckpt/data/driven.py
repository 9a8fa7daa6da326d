"""A loader whose epochs a trainer begins and ends, and which it may read ahead of."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import torch

from asyncckpt import rng
from asyncckpt.data.loaders import LoaderView
from asyncckpt.data.states import copied, is_stateful
from asyncckpt.data.tracker import END, LoaderTracker


class DrivenLoader:
    """Stands in for a loader. Iterating it goes on from the tracker's position.

    The trainer calls ``set_epoch`` itself, and may leave an epoch before its end.
    """

    def __init__(
        self, tracker: LoaderTracker, loader: Any, device: torch.device
    ) -> None:
        self._tracker, self._loader, self._device = tracker, loader, device
        tracker.sets_epoch = False
        #: The trainer holds one batch that it has not trained on.
        self.is_read_ahead = False
        self._is_exhausted = False
        self._rng: dict[str, Any] | None = None  # from before that batch was read
        self._saved_rng: dict[str, Any] | None = None
        self._was_exhausted = False
        self.has_own_state = is_stateful(loader)
        # The tracker saves such a state only within an epoch.
        self._is_opaque = self.has_own_state and LoaderView(loader).base is None

    @property
    def taken(self) -> int:
        """The batches of its current pass that were trained on."""
        return (self._tracker.pinned or self._tracker.place)["taken"]

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker may get a copy of the trainer, and has no use for a tracker.
        return itemgetter(0), ([self._loader],)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._is_exhausted, self._was_exhausted = self._was_exhausted, False
        return self

    def __next__(self) -> Any:
        tracker = self._tracker
        if self._saved_rng:
            rng.restore(self._saved_rng, self._device)
            self._saved_rng = None
        if self.is_read_ahead:
            tracker.pinned = None
            tracker.pinned, self._rng = tracker.snapshot(), rng.capture(self._device)
        if self._is_exhausted or (batch := tracker.advance(self._loader)) is END:
            self._is_exhausted, tracker.pinned = True, None
            raise StopIteration
        return batch

    def end_epoch(self) -> None:
        """Have the next pass begin at the first batch, as a new ``iter`` does."""
        if isinstance(self._loader, Iterator):
            return  # It cannot begin again, so its count of batches goes on.
        self._tracker.pinned, self._rng, self._is_exhausted = None, None, False
        if self._tracker.place["taken"]:
            self._tracker.end_epoch()

    def state_dict(self) -> dict[str, Any]:
        """What a resume needs beside the tracker's position."""
        state = {"taken": self.taken, "exhausted": self._is_exhausted, "rng": self._rng}
        if self._is_opaque and not self.taken:
            state["between_epochs"] = copied(self._loader.state_dict())
        return state

    def load_state_dict(self, state: dict[str, Any], *, is_same_world: bool) -> None:
        self._was_exhausted = state["exhausted"]
        if not is_same_world:
            return
        self._saved_rng = state["rng"]
        if self._is_opaque and "between_epochs" in state:
            # It may take this for the rest of the last epoch, and yield nothing once.
            with rng.unchanged(self._device):
                self._loader.load_state_dict(copied(state["between_epochs"]))
                if next(iter(self._loader), END) is not END:
                    self._loader.load_state_dict(copied(state["between_epochs"]))
