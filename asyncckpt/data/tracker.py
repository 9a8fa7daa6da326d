"""One loader's position as it moves, and the iterator that moves it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from torch.utils.data import RandomSampler

from asyncckpt.data import identity, iterators, settings, stateful_parts
from asyncckpt.data.loaders import LoaderView
from asyncckpt.data.refit import refit
from asyncckpt.data.schema import NO_CARRYOVER, LoaderPosition
from asyncckpt.data.stateful_parts import StatefulParts
from asyncckpt.data.stream import EpochStream
from asyncckpt.errors import UsageError

T = TypeVar("T")
END: Any = object()


def _nobody() -> None:
    return None


class _Held:
    """Acts as a weak reference to an object that allows none, such as a list."""

    def __init__(self, thing: Any) -> None:
        self._thing, self._unshared = thing, object()

    def __call__(self) -> Any:
        if sys.getrefcount(self._thing) <= sys.getrefcount(self._unshared):
            self._thing = None
        return self._thing


def beginning(view: LoaderView, epoch: int = 0) -> LoaderPosition:
    """Return the position of a loader that has not been read."""
    return LoaderPosition(
        shape=view.shape(),
        epoch=epoch,
        taken=0,
        ended=False,
        held=False,
        foreign=False,
        recut=False,
        settings=settings.capture(view.parts()),
        carry=NO_CARRYOVER if view.base is None else iterators.carry(view.base),
        start=None,
        mark=None,
        states=StatefulParts(view).capture(),
    )


class LoaderTracker:
    """Follows one loader's position. Between epochs it holds the loader weakly."""

    def __init__(self, place: LoaderPosition, *, restored: bool) -> None:
        self.place = place
        #: The loader has yet to be brought to ``place``.
        self.restored = restored
        #: ``batches`` was called for it since the last load.
        self.claimed = False
        self.loader: Callable[[], Any] = _nobody
        self.driver: Callable[[], object] = _nobody
        self.origin: LoaderPosition | None = None
        #: The dataset's fingerprint from before it was read.
        self.data: str | None = None
        #: Whether it gives the loader's parts the number of each epoch.
        self.sets_epoch = True
        #: The position to save, while a trainer has read beyond it.
        self.pinned: LoaderPosition | None = None
        self._read = False
        self._open: tuple[LoaderView, EpochStream, Iterator[Any]] | None = None

    @property
    def is_held(self) -> bool:
        return self.place["held"] or self.driver() is not None

    @property
    def is_at_end(self) -> bool:
        place = self.place
        return place["ended"] or 0 < place["taken"] == place["shape"]["batches"]

    def bind(self, loader: Any) -> list[str]:
        """Take a loader for this position, and return notes for the user."""
        self._read = False
        try:
            self.loader = weakref.ref(loader)
        except TypeError:
            self.loader = _Held(loader)
        view = LoaderView(loader)
        identity.note_in_use(loader)
        iterators.undo_prefetch(view.base)
        self.origin = beginning(view)
        self.data = identity.fingerprint(view)
        if not self.restored:
            return []
        # An epoch that the script has just set is newer than the saved one.
        chosen = {
            name: value
            for name, value in self.origin["settings"].items()
            if name.endswith(".epoch") and value
        }
        notes = self._fit(view)
        settings.apply(view.parts(), chosen)
        return notes

    def move_to(self, place: LoaderPosition) -> list[str]:
        """Go to a loaded position, and return notes for the user."""
        loader = self.loader()
        self._close()
        self.place, self.restored = place.copy(), True
        self.claimed, self.driver, self.pinned = False, _nobody, None
        return [] if loader is None else self._fit(LoaderView(loader))

    def _fit(self, view: LoaderView) -> list[str]:
        parts = view.parts()
        shuffles = isinstance(parts.get("sampler0"), RandomSampler)
        self.place, notes = refit(
            self.place,
            view.shape(),
            view.data_rank(),
            has_shuffler=shuffles,
            replays=view.loses_samples,
        )
        iterators.forget_state(view.base)  # it may be among the job's objects too
        if self.place["ended"] or not self.place["taken"]:
            stateful = StatefulParts(view)
            stateful.rewind(stateful.differing(stateful_parts.of(self.place)))
        settings.apply(parts, self.place["settings"])
        return notes

    def snapshot(self) -> LoaderPosition:
        if self.pinned:
            return self.pinned
        place: LoaderPosition = {**self.place, "held": self.is_held}
        if self.data:
            place["data"] = self.data
        if (loader := self.loader()) is None:
            return place
        view = self._open[0] if self._open else LoaderView(loader)
        place["settings"] = settings.capture(view.parts())
        if not self.restored and (place["ended"] or not self._open):
            place["states"] = StatefulParts(view).capture()
        if self._open and not place["ended"]:
            stream = self._open[1]
            place["states"] = stream.stateful.capture(stream.stateful.ours)
            place["start"], place["carry"] = stream.opening(), stream.carry
            place["mark"] = stream.mark(place["taken"])
        elif view.base is not None and not self.restored:
            place["carry"] = iterators.carry(view.base)
        return place

    def hand_to(self, driver: object) -> None:
        """Let another loop go on with the epoch."""
        self.driver = weakref.ref(driver)
        self.place["held"] = False
        if self._open and not self.place["ended"]:
            view, stream, _ = self._open
            if stream.is_disturbed():
                self._suspend()
            else:
                view.enter()

    def advance(self, loader: Any) -> Any:
        """Return the next batch, or `END` as the position enters the next epoch."""
        try:
            batch = next(self._open[2], END) if self._open else self._begin(loader)
        except BaseException:
            self._suspend()  # accelerate's generator is dead, but the position is good
            raise
        if batch is END or self._open is None:
            self.end_epoch()
            return END
        self.place["taken"] += 1
        if self._open[0].looks_ahead and loader.end_of_dataloader:
            self.place["ended"] = True
        return batch

    def end_epoch(self) -> None:
        if self._open and (stream := self._open[1]).has_reloaded:
            stream.stateful.rewind(stream.stateful.capture())
        self._open, place = None, self.place
        place.update({"epoch": place["epoch"] + 1, "taken": 0, "ended": False})
        place.update({"recut": False, "start": None, "mark": None})
        if not self.restored:
            place.update({"settings": {}, "carry": NO_CARRYOVER, "states": {}})

    def _begin(self, loader: Any) -> Any:
        view, place = LoaderView(loader), self.place
        shape = place["shape"] = view.shape()
        taken, total = place["taken"], shape["batches"]
        beyond = view.looks_ahead and total is not None and taken >= max(total, 1)
        if place["ended"] or beyond:
            view.count_epoch()
            return END
        if isinstance(loader, Iterator) and self._read and self.restored:
            raise UsageError(
                "batches() cannot go back in an iterator that it has read from. Call "
                "batches() with a new one, or pass a loader or a list."
            )
        self._read = True
        if self.sets_epoch:
            view.set_epoch(place["epoch"])
        stream = EpochStream(view, place.copy(), restored=self.restored)
        batches: Iterator[Any]
        if view.looks_ahead:
            with view.reading(stream.open, resumed=taken > 0):
                batches = iter(loader)
                batch = next(batches, END)
            if stream.repeats_first:
                batch = next(batches, END)
            elif batch is END and taken:
                view.count_epoch()  # accelerate does not count an empty one
        else:
            batches = stream.open()
            batch = next(batches, END)
        self._open, self.restored = (view, stream, batches), False
        place.update({"recut": False, "start": None, "mark": None})
        return batch

    def _suspend(self) -> None:
        if self._open:
            self.place = {**self.snapshot(), "held": False}
            self.restored = True
            self._close()

    def _close(self) -> None:
        if self._open:
            self._open[0].leave()
            self._open = None


class Batches(Generic[T]):
    """A loader's batches, from its saved position on."""

    def __init__(self, tracker: LoaderTracker, loader: Any, epochs: int | None) -> None:
        self._tracker, self._loader, self._epochs = tracker, loader, epochs

    @property
    def epoch(self) -> int:
        """The epoch of the batch last yielded; outside a loop, of the one to come."""
        tracker = self._tracker
        return tracker.place["epoch"] + (tracker.is_at_end and not tracker.is_held)

    def __iter__(self) -> Batches[T]:
        return self

    def __next__(self) -> T:
        tracker, epochs = self._tracker, self._epochs
        if self._loader is None:
            raise StopIteration
        # A loop that was left at an epoch's last batch has finished that epoch.
        left_over = False
        if tracker.driver() is not self:
            left_over = tracker.is_at_end and not tracker.place["held"]
            tracker.hand_to(self)
        while epochs is None or tracker.place["epoch"] < epochs:
            batch: T = tracker.advance(self._loader)
            if batch is not END:
                return batch
            if epochs is None and not left_over:
                break
            left_over = False
        self._loader, tracker.driver = None, _nobody
        raise StopIteration
