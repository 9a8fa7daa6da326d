"""The positions of all loaders of a run, and which loader has which."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from asyncckpt.errors import UsageError
from asyncckpt.log import logger
from asyncckpt.state.data import schema
from asyncckpt.state.data.loaders import View
from asyncckpt.state.data.schema import Place
from asyncckpt.state.data.track import Batches, Track, beginning

T = TypeVar("T")


class Positions:
    """Where a process is in its data. Only the training thread may use it."""

    def __init__(self) -> None:
        self._prepared: dict[int, Track] = {}
        self._others: list[Track] = []

    @property
    def _tracks(self) -> list[Track]:
        return [*self._prepared.values(), *self._others]

    @property
    def is_empty(self) -> bool:
        return not self._tracks

    @property
    def has_loader(self) -> bool:
        return any(track.origin is not None for track in self._tracks)

    def reads(self, prepared: Sequence[object]) -> bool:
        """Whether a loop is open, or has been on one of the ``prepared`` loaders."""
        return any(
            track.driver() is not None or any(track.loader() is p for p in prepared)
            for track in self._tracks
        )

    def awaits(self, loader: object) -> bool:
        """Whether a position was loaded for data of its length, and is still unused."""
        return _awaits(self._tracks, View(loader))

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
        track = next((t for t in self._tracks if t.loader() is loader), None)
        if track is None:
            index = next((i for i, p in enumerate(prepared) if p is loader), None)
            if index is None:
                track = self._for_other(View(loader), epochs)
            else:
                track = self._for_prepared(View(loader), index, len(prepared))
            for note in track.bind(loader):
                logger.warning("%s", note)
        track.claimed = True
        return Batches(track, loader, epochs)

    def stand_in_for(self, member: object) -> object:
        """Return the object that saves and loads this member of the source."""
        return member

    def forget(self) -> None:
        """Have every loader start from its first epoch."""
        self._prepared, self._others = {}, []

    def state(self) -> dict[str, Any]:
        """Return the positions now. The batch last yielded counts as consumed."""
        state: dict[str, Any] = {}
        if self._prepared:
            tracks = map(self._prepared.get, range(max(self._prepared) + 1))
            state["prepared"] = [track and track.snapshot() for track in tracks]
        if self._others:
            state["others"] = [track.snapshot() for track in self._others]
        return state

    def check(self, state: object) -> None:
        """Raise unless ``state`` is what `state` returns. Changes nothing."""
        schema.parse(state)

    def restore(self, state: object, *, same_world: bool) -> list[str]:
        """Go to the positions in ``state``, and return notes for the user.

        In another world size, ``state`` is rank 0's.
        """
        prepared, others = schema.parse(state)
        notes: list[str] = []
        for place in filter(None, [*prepared, *others]):
            place["foreign"] |= not same_world
            notes += _limits(place)
        self._prepared = _move(self._prepared, prepared, notes)
        self._others = list(
            _move(dict(enumerate(self._others)), others, notes).values()
        )
        return list(dict.fromkeys(notes))

    def _for_prepared(self, view: View, index: int, count: int) -> Track:
        for other, track in self._prepared.items():
            if other >= count and track.restored and track.place["held"]:
                logger.warning(
                    "The checkpoint was saved while reading prepared loader number %d, "
                    "but only %d are prepared now, so its position is not used. "
                    "Prepare the same loaders in the same order in every run.",
                    other + 1,
                    count,
                )
        if not (index in self._prepared and _is_waiting(self._prepared[index])):
            _warn_if_waiting(self._others, view, "not prepared by accelerate")
            self._prepared[index] = Track(beginning(view), restored=False)
        return self._prepared[index]

    def _for_other(self, view: View, epochs: int | None) -> Track:
        """Find the position of a loader that has only its shape to be known by."""
        shape = view.shape()
        alike = [t for t in self._others if t.place["shape"] == shape]
        for track in alike:
            if _is_waiting(track):
                return track
        for track in alike:
            if track.loader() is None:  # the script makes a new loader for each epoch
                epoch = track.place["epoch"] if epochs is None else 0
                track.place, track.restored = beginning(view, epoch), False
                return track
        changed = [t for t in self._others if _is_waiting(t) and t.loader() is None]
        if changed:
            same_data = (
                t for t in changed if t.place["shape"]["samples"] == shape["samples"]
            )
            return next(same_data, changed[0])
        _warn_if_waiting(self._prepared.values(), view, "prepared by accelerate")
        self._others.append(Track(beginning(view), restored=False))
        return self._others[-1]


def _is_waiting(track: Track) -> bool:
    return track.restored and not track.claimed


def _awaits(tracks: Iterable[Track], view: View) -> bool:
    return any(
        _is_waiting(t) and t.place["shape"]["samples"] == view.shape()["samples"]
        for t in tracks
    )


def _warn_if_waiting(tracks: Iterable[Track], view: View, kind: str) -> None:
    """Taking that position would be a guess: this loader may serve another purpose."""
    if _awaits(tracks, view):
        logger.warning(
            "This loader starts from its first epoch. The checkpoint has a position "
            "for data of its length, but in a loader that was %s. To go on from "
            "there, give batches() such a loader.",
            kind,
        )


def _move(
    tracks: dict[int, Track], places: Sequence[Place | None], notes: list[str]
) -> dict[int, Track]:
    """Return the tracks after a load, each live one moved to its loaded place."""
    moved = {}
    for index in sorted({*tracks, *range(len(places))}):
        track = tracks.get(index)
        place = places[index] if index < len(places) else None
        if place is None and track and track.loader() is not None:
            place = track.origin
            notes.append(
                "A loader had no position in the checkpoint, so it starts again from "
                "its first epoch."
            )
        if place is not None:
            moved[index] = track or Track(place, restored=True)
            notes += moved[index].move_to(place)
    return moved


def _limits(place: Place) -> list[str]:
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
