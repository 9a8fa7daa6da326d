"""Reads Lightning's training loaders through trackers, and resumes them.

The user's loaders stay where Lightning keeps them. Only the iterator that it makes for
each epoch gets stand-ins.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

from torch.utils.data import DataLoader

from asyncckpt.integrations.interface import (
    DrivenLoader,
    digest_of,
    loader_settings,
    restore_loader_settings,
)
from asyncckpt.integrations.lightning import counters
from asyncckpt.integrations.lightning.job import TrainerJob
from asyncckpt.integrations.lightning.packages import Patches

_BATCH_COUNTS = ("ready", "started", "processed", "completed")


class Loaders:
    def __init__(self, job: TrainerJob) -> None:
        self._job, self._loop = job, job.trainer.fit_loop
        self._built: dict[str, Any] | None = None  # when train_dataloader() was called
        self._driven: list[DrivenLoader] = []
        self._unread = Patches()

    def install(self, patches: Patches) -> None:
        patches.wrap(self._loop, "setup_data", self._setup_data)
        patches.wrap(self._loop, "_load_combined_loader_states", self._hide_loaders)

    def open_epoch(self, original: Callable[[Any], None], fetcher: Any) -> None:
        """Stand in for the epoch loop's ``on_run_start``."""
        combined, progress = self._loop._combined_loader, self._batch_progress
        with Patches() as patches:
            patches.set(combined, "_flattened", list(map(_Unread, combined.flattened)))
            original(fetcher)
        self._follow()
        reads_ahead = fetcher.length is None and hasattr(fetcher, "prefetch_batches")
        for each in self._driven:
            each.is_read_ahead = reads_ahead
        with Patches() as patches:
            patches.set(combined, "_flattened", self._driven)
            iter(fetcher)
        fetcher.fetched += progress.current.ready

    def end_epoch(self) -> None:
        for each in self._driven:
            each.end_epoch()

    def state_dict(self, *, is_mid_epoch: bool) -> dict[str, Any]:
        loop, val_loop = self._loop, self._loop.epoch_loop.val_loop
        validation = val_loop._combined_loader
        state = {
            "built": self._built,
            "is_reloaded": not is_mid_epoch and bool(loop._should_reload_train_dl),
            "has_own_state": any(each.has_own_state for each in self._driven),
            "loaders": [each.state_dict() for each in self._driven],
            "validation_built_in": val_loop._last_val_dl_reload_epoch,
            "validation_workers": None
            if validation is None
            else list(map(_has_workers, validation.flattened)),
            "validation_settings": list(
                map(loader_settings, () if validation is None else validation.flattened)
            ),
        }
        if is_mid_epoch:
            iterator, fetcher = loop._combined_loader._iterator, loop._data_fetcher
            ahead = len(getattr(fetcher, "batches", ()))
            state["fetched"] = fetcher.fetched - ahead
            state["cycled"] = list(getattr(iterator, "_consumed", ()))
        return state

    def rebuild(self, state: dict[str, Any], latest: Any) -> None:
        """Call ``train_dataloader`` as the saved run did, or would have next.

        ``latest`` is the data module's state at the save.
        """
        trainer, loop, built = self._job.trainer, self._loop, state["built"]
        # configure_optimizers may have asked for a loader, and so moved the data on.
        is_built, data = self._built is not None, trainer.datamodule
        if is_built and latest and trainer.reload_dataloaders_every_n_epochs:
            data.load_state_dict(deepcopy(latest))
        if state["is_reloaded"] or not built:
            self._job.handle.forget_position()
            loop._combined_loader = None
            loop.setup_data()
            return
        # Building has a barrier, so all ranks must do it or none.
        any_rank = trainer.strategy.reduce_boolean_decision
        if is_built and any_rank(digest_of(self._built) != digest_of(built), all=False):
            loop._combined_loader = None
        with counters.back_at(trainer, built), Patches() as patches:
            # Only a loader with a state of its own needs the data module's latest.
            if (then := built["datamodule"]) and latest and not state["has_own_state"]:
                patches.callback(data.load_state_dict, deepcopy(latest))
                data.load_state_dict(deepcopy(then))
            loop.setup_data()
        self._built = built

    def resume_validation(self, state: dict[str, Any], *, is_same_world: bool) -> None:
        """Start the validation loaders' workers, and restore their generators.

        Persistent workers draw a seed as they start, which the saved run is past.
        """
        trainer, val_loop = self._job.trainer, self._loop.epoch_loop.val_loop
        if state["validation_workers"] is None or not trainer.enable_validation:
            return
        trainer.validating = True
        val_loop.setup_data()
        trainer.training = True
        val_loop._last_val_dl_reload_epoch = state["validation_built_in"]
        loaders = val_loop._combined_loader.flattened
        for loader, had in zip(loaders, state["validation_workers"], strict=False):
            if had and getattr(loader, "persistent_workers", False):
                iter(loader)
        # A training loader that was built just now may have drawn from a shared one.
        if is_same_world and not state["is_reloaded"]:
            for each in zip(loaders, state["validation_settings"], strict=False):
                restore_loader_settings(*each)

    def take_positions(self, state: dict[str, Any], *, is_same_world: bool) -> None:
        """Give the loaders their saved positions, and count their batches anew."""
        if state["is_reloaded"] or not state["built"]:
            return
        self._follow()
        for each, saved in zip(self._driven, state["loaders"], strict=False):
            each.load_state_dict(saved, is_same_world=is_same_world)
        before = max((saved["taken"] for saved in state["loaders"]), default=0)
        now = max(each.taken for each in self._driven)
        if "fetched" in state and before not in (0, now):  # another global batch
            current = self._batch_progress.current
            state["fetched"] = state["fetched"] * now // before
            for name in _BATCH_COUNTS:
                setattr(current, name, getattr(current, name) * now // before)

    def continue_epoch(self, state: dict[str, Any]) -> None:
        """Once the epoch is open, bring Lightning's iterator to the same batch."""
        iterator, fetcher = (
            self._loop._combined_loader._iterator,
            self._loop._data_fetcher,
        )
        iterator._idx += state["fetched"]
        fetcher.fetched += state["fetched"] - self._batch_progress.current.ready
        for index, has_cycled in enumerate(state["cycled"][: len(self._driven)]):
            if has_cycled and hasattr(iterator, "_consumed"):
                iterator._consumed[index] = True

    @property
    def _batch_progress(self) -> Any:
        return self._loop.epoch_loop.batch_progress

    def _follow(self) -> None:
        if not self._driven:
            loaders = self._loop._combined_loader.flattened
            device = self._job.trainer.strategy.root_device
            self._driven = self._job.handle.drive(loaders, device)

    def _setup_data(self, original: Callable[[], None]) -> None:
        loop = self._loop
        if loop._combined_loader is None or loop._should_reload_train_dl:
            self._driven, self._built = [], counters.moment(self._job.trainer)
            self._built["datamodule"] = self._state_before_reload()
        with self._unread:
            original()

    def _state_before_reload(self) -> Any:
        """A data module that is asked again and again may count which data is next."""
        trainer = self._job.trainer
        if trainer.reload_dataloaders_every_n_epochs and trainer.datamodule:
            with suppress(Exception):  # It may need the loader that it has yet to make.
                return deepcopy(trainer.datamodule.state_dict())
        return None

    def _hide_loaders(self, original: Callable[[], None]) -> None:
        """Lightning opens an iterator next, before the position is known."""
        original()
        combined = self._loop._combined_loader
        self._unread.set(combined, "_flattened", list(map(_Unread, combined.flattened)))


class _Unread:
    """Has a loader's length, and no batches."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


def _has_workers(loader: Any) -> bool:
    is_persistent = isinstance(loader, DataLoader) and loader.persistent_workers
    return is_persistent and loader._iterator is not None
