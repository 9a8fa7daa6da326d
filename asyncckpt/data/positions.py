"""The positions of all loaders of a run, and which loader has which."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from asyncckpt.data import identity, schema
from asyncckpt.data.driven import DrivenLoader
from asyncckpt.data.loaders import LoaderView
from asyncckpt.data.refit import SAME_SAMPLE
from asyncckpt.data.schema import LoaderPosition
from asyncckpt.data.tracker import Batches, LoaderTracker, beginning
from asyncckpt.errors import UsageError
from asyncckpt.log import logger

T = TypeVar("T")
NO_POSITION = (
    "No data position was restored, since the saved run did not read its loader "
    "through batches() on the checkpointer that saved."
)


class Positions:
    """Where a process is in its data. Only the training thread may use it."""

    def __init__(self) -> None:
        self._prepared: dict[int, LoaderTracker] = {}
        self._others: list[LoaderTracker] = []
        # Since the last save: the loaded positions that were given to a loader unlike
        # the saved one, and those that were refused to a loader.
        self._lent: list[tuple[LoaderTracker, LoaderPosition]] = []
        self._denied: list[LoaderTracker] = []
        # Whether a load found no position, and the user has yet to be told.
        self.is_missing = False

    @property
    def _trackers(self) -> list[LoaderTracker]:
        return [*self._prepared.values(), *self._others]

    @property
    def is_empty(self) -> bool:
        return not self._trackers

    @property
    def has_loader(self) -> bool:
        return any(tracker.origin is not None for tracker in self._trackers)

    def reads(self, prepared: Sequence[object]) -> bool:
        """Whether a loop is open, or has been on one of the ``prepared`` loaders."""
        return any(
            tracker.driver() is not None or any(tracker.loader() is p for p in prepared)
            for tracker in self._trackers
        )

    def awaits(self, loader: object) -> bool:
        """Whether a position was loaded for data of its length, and is still unused."""
        return _awaits(self._trackers, LoaderView(loader))

    def batches(
        self, loader: Iterable[T], epochs: int | None, prepared: Sequence[object]
    ) -> Batches[T]:
        """Return ``loader``'s batches from its position on. Reads nothing yet."""
        if epochs is not None and (
            isinstance(epochs, bool) or not hasattr(epochs, "__index__") or epochs < 0
        ):
            raise UsageError(
                f"epochs must be the run's total number of epochs, or None for the "
                f"rest of the current one, not {epochs!r}."
            )
        if not (hasattr(loader, "__iter__") or hasattr(loader, "__getitem__")):
            raise UsageError(
                f"batches() needs a DataLoader or another iterable, not "
                f"{type(loader).__name__}."
            )
        if self.is_missing:
            self.is_missing = False
            logger.warning("%s", NO_POSITION)
        tracker = next((t for t in self._trackers if t.loader() is loader), None)
        if tracker is None:
            index = next((i for i, p in enumerate(prepared) if p is loader), None)
            if index is None:
                tracker = self._for_other(LoaderView(loader), epochs)
            else:
                tracker = self._for_prepared(LoaderView(loader), index, len(prepared))
            for note in tracker.bind(loader):
                logger.warning("%s", note)
        tracker.claimed = True
        return Batches(tracker, loader, epochs)

    def drive(
        self, loaders: Sequence[object], device: torch.device
    ) -> list[DrivenLoader]:
        """Follow a trainer's loaders, which are known by their order."""
        driven = []
        for index, loader in enumerate(loaders):
            tracker = self._for_prepared(LoaderView(loader), index, len(loaders))
            _warn_of_losses(tracker.bind(loader))
            tracker.claimed = True
            driven.append(DrivenLoader(tracker, loader, device))
        return driven

    def give_to(self, loader: object) -> bool:
        """Give a loaded position to a loader that is known to stand for the saved one.

        Returns whether there was an unused one.
        """
        view = LoaderView(loader)
        if not (waiting := [t for t in self._others if _is_waiting(t)]):
            return False
        tracker = max(waiting, key=lambda t: identity.similarity(view, t.place))
        _warn_of_losses(tracker.bind(loader))
        return True

    def forget(self) -> None:
        """Have every loader start from its first epoch."""
        self._prepared, self._others, self.is_missing = {}, [], False
        self._lent, self._denied = [], []

    def state(self) -> dict[str, Any]:
        """Return the positions now. The batch last yielded counts as consumed."""
        if any(
            _is_waiting(tracker) and tracker.place["held"] for tracker in self._denied
        ):
            logger.warning(
                "No loader has taken the position that the saved run was at, since the "
                "one given to batches() is unlike its loader. It began at its first "
                "epoch. To go on from there, build that loader, and load again."
            )
        self._lent, self._denied = [], []
        state: dict[str, Any] = {}
        if self._prepared:
            trackers = map(self._prepared.get, range(max(self._prepared) + 1))
            state["prepared"] = [tracker and tracker.snapshot() for tracker in trackers]
        if self._others:
            state["others"] = [tracker.snapshot() for tracker in self._others]
        return state

    def check(self, state: object) -> None:
        """Raise unless ``state`` is what `state` returns. Changes nothing."""
        schema.parse(state)

    def restore(self, state: object, *, same_world: bool) -> list[str]:
        """Go to the positions in ``state``, and return notes for the user.

        In another world size, ``state`` is rank 0's.
        """
        prepared, others = schema.parse(state)
        self._lent, self._denied, self.is_missing = [], [], False
        notes: list[str] = []
        for place in filter(None, [*prepared, *others]):
            place["foreign"] |= not same_world
            notes += _limits(place)
        self._prepared = _move(self._prepared, prepared, notes)
        self._others = list(
            _move(dict(enumerate(self._others)), others, notes).values()
        )
        return list(dict.fromkeys(notes))

    def _for_prepared(self, view: LoaderView, index: int, count: int) -> LoaderTracker:
        for other, tracker in self._prepared.items():
            if other >= count and tracker.restored and tracker.place["held"]:
                logger.warning(
                    "The checkpoint was saved while reading prepared loader number %d, "
                    "but only %d are prepared now, so its position is not used. "
                    "Prepare the same loaders in the same order in every run.",
                    other + 1,
                    count,
                )
        if not (index in self._prepared and _is_waiting(self._prepared[index])):
            _warn_if_waiting(self._others, view, "not prepared by accelerate")
            self._prepared[index] = LoaderTracker(beginning(view), restored=False)
        return self._prepared[index]

    def _for_other(self, view: LoaderView, epochs: int | None) -> LoaderTracker:
        """Find the position of an unprepared loader, by its shape and its dataset."""
        shape = view.shape()
        waiting = [t for t in self._others if _is_waiting(t)]
        waiting.sort(key=lambda t: identity.similarity(view, t.place), reverse=True)
        alike = [t for t in waiting if t.place["shape"] == shape]
        if tracker := self._take_one_of(alike, view) or self._take_back(view):
            return tracker
        for tracker in self._others:
            # The script makes a new loader for each epoch.
            is_free = tracker.loader() is None and not _is_waiting(tracker)
            if is_free and tracker.place["shape"] == shape:
                epoch = tracker.place["epoch"] if epochs is None else 0
                tracker.place, tracker.restored = beginning(view, epoch), False
                return tracker
        changed = [t for t in waiting if t not in alike and t.loader() is None]
        if tracker := self._take_one_of(changed, view):
            self._lent.append((tracker, tracker.place.copy()))
            return tracker
        _warn_if_waiting(self._prepared.values(), view, "prepared by accelerate")
        self._others.append(LoaderTracker(beginning(view), restored=False))
        return self._others[-1]

    def _take_one_of(
        self, trackers: list[LoaderTracker], view: LoaderView
    ) -> LoaderTracker | None:
        for tracker in trackers:
            fits = identity.may_have_changed(identity.similarity(view, tracker.place))
            if fits and not identity.belongs_to_another(view, tracker.place):
                return tracker
            self._denied.append(tracker)
        return None

    def _take_back(self, view: LoaderView) -> LoaderTracker | None:
        """Return a loaded position of this loader's that another has taken first."""
        for at, (other, place) in enumerate(self._lent):
            if place["shape"] == view.shape() and other.origin:
                logger.warning(
                    "A loader of length %s was taken for this one, and began at its "
                    "position. Each now has its own. To avoid that, call batches() for "
                    "this loader first.",
                    other.place["shape"]["samples"],
                )
                del self._lent[at]
                other.move_to(other.origin)
                other.claimed = True
                self._others.append(LoaderTracker(place, restored=True))
                return self._others[-1]
        return None


def _warn_of_losses(notes: list[str]) -> None:
    """Log them, except that the batch has changed: a trainer may accumulate more."""
    for note in notes:
        if not note.endswith(SAME_SAMPLE):
            logger.warning("%s", note)


def _is_waiting(tracker: LoaderTracker) -> bool:
    return tracker.restored and not tracker.claimed


def _awaits(trackers: Iterable[LoaderTracker], view: LoaderView) -> bool:
    return any(
        _is_waiting(t) and t.place["shape"]["samples"] == view.shape()["samples"]
        for t in trackers
    )


def _warn_if_waiting(
    trackers: Iterable[LoaderTracker], view: LoaderView, kind: str
) -> None:
    """Warn of an unused position. To take it would be a guess."""
    if _awaits(trackers, view):
        logger.warning(
            "This loader starts from its first epoch. The checkpoint has a position "
            "for data of its length, but in a loader that was %s. To go on from "
            "there, give batches() such a loader.",
            kind,
        )


def _move(
    trackers: dict[int, LoaderTracker],
    places: Sequence[LoaderPosition | None],
    notes: list[str],
) -> dict[int, LoaderTracker]:
    """Return the trackers after a load, each live one moved to its loaded position."""
    moved = {}
    for index in sorted({*trackers, *range(len(places))}):
        tracker = trackers.get(index)
        place = places[index] if index < len(places) else None
        if place is None and tracker and tracker.loader() is not None:
            place = tracker.origin
            notes.append(
                "A loader had no position in the checkpoint, so it starts again from "
                "its first epoch."
            )
        if place is not None:
            moved[index] = tracker or LoaderTracker(place, restored=True)
            notes += moved[index].move_to(place)
    return moved


def _limits(place: LoaderPosition) -> list[str]:
    notes = []
    if place["start"] and not place["shape"]["in_order"]:
        notes.append(
            "The loader has in_order=False, so a few batches around the saved position "
            "may be repeated or missed."
        )
    if place["carry"]["workers"] is None:
        notes.append(
            "The loader's persistent workers were started outside batches(), so any "
            "random draws in them (augmentation) will differ."
        )
    elif place["foreign"] and place["shape"]["workers"]:
        notes.append(
            "In another world size, random draws in the loader's workers "
            "(augmentation) will differ."
        )
    return notes
