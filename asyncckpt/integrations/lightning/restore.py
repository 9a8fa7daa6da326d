"""Chooses a checkpoint and loads it, in two steps as Lightning does.

The Python values come first, since ``on_load_checkpoint`` may change the model, and a
callback's state may change the optimizer. The tensors come once both are built.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from asyncckpt import Checkpoint, CheckpointNotFoundError, MismatchError
from asyncckpt.integrations.interface import Location, logger
from asyncckpt.integrations.lightning import hooks, native
from asyncckpt.integrations.lightning.job import AVERAGE, VALUES, TrainerJob
from asyncckpt.integrations.lightning.packages import Patches, overrides
from asyncckpt.integrations.lightning.weights import Edits


class Restore:
    """By itself it serves ``validate``, ``test`` and ``predict``."""

    def __init__(self, job: TrainerJob, *, is_fit: bool = False) -> None:
        self._job, self._is_fit = job, is_fit
        self._path: str | None = None  # None for the run's newest
        self._native: dict[str, Any] | None = None
        #: The checkpoint of ours that is loaded, and its dict after the load hooks.
        self.source: Checkpoint | None = None
        self.checkpoint: dict[str, Any] = {}
        self.datamodule_state: Any = None

    @property
    def is_own_run(self) -> bool:
        run = Location.parse(self._job.settings.path)
        return self._path is None or Location.parse(self._path).parent == run

    def install(self, patches: Patches) -> None:
        patches.wrap(
            self._job.trainer._checkpoint_connector,
            "_restore_modules_and_callbacks",
            self._load_values,
        )

    def load_tensors(self, before_load: Callable[[dict[str, Any]], None]) -> None:
        """Load the whole job. ``before_load`` is given the saved values."""
        job = self._job
        job.find_objects()
        if self._path and self._native is not None:
            native.load_training_state(job, self._path, self._native)
        self._native = None
        while self.source:
            before_load(job.values.state)
            job.values.state = {}
            if (loaded := job.load(self._path)) is None:
                raise CheckpointNotFoundError(
                    f"{self.source.path} was deleted while the job started. Start it "
                    "again."
                )
            if loaded.path == self.source.path:
                self.source = loaded
                return
            self._give(loaded)  # The newest was damaged, and its hooks have run.

    def load_again(self, names: list[str]) -> None:
        assert self.source
        self._job.load(self._path or self.source.step, only=names, is_logged=False)

    def _load_values(
        self, original: Callable[..., None], path: Any = None, *args: Any
    ) -> None:
        job, connector = self._job, self._job.trainer._checkpoint_connector
        self._path = self._choose(os.fspath(path) if path else None)
        if self._path and not self._is_ours(self._path):
            if native.is_left_to_lightning(job.trainer, self._path):
                return original(path, *args)
            weights_only = args[0] if args else None
            self._native = native.load_values(
                job, self._path, weights_only, self._load_model_for_hooks
            )
        elif (self._path or self._is_fit) and (loaded := self._read_values()):
            self._give(loaded)
        connector._ckpt_path = self.source.path if self.source else self._path
        if not self._is_fit:
            job.handle.close()  # It has prepared a buffer, and nothing will be saved.
        return None

    def _read_values(self) -> Checkpoint | None:
        job = self._job
        try:
            handle = job.settings.handle({VALUES: job.values}).logging_loads(False)
            return handle.load(self._path, only=[VALUES])
        except MismatchError as error:
            raise MismatchError(
                f"{Location.parse(self._path or job.settings.path)} was not saved by "
                "AsyncCheckpoint, so it has no place in Lightning's loops. Give this "
                "job a path of its own. To start from those weights, load them into "
                "the module with AsyncCheckpointer before fit."
            ) from error

    def _is_ours(self, path: str) -> bool:
        is_file = native.is_download(path) or os.path.isfile(path)
        return not is_file and self._job.handle.has_commit(path)

    def _give(self, source: Checkpoint) -> None:
        self.source = source
        saved = self._job.values.state["checkpoint"]
        self.checkpoint = hooks.give(self._job, saved, source, self._load_weights)
        key = type(self._job.trainer.datamodule).__qualname__
        self.datamodule_state = deepcopy(self.checkpoint.get(key))

    def _choose(self, given: str | None) -> str | None:
        """A relaunch has the same ``ckpt_path``, and must not go back to it."""
        job = self._job
        if not (given and self._is_fit):
            return given
        run, location = Location.parse(job.settings.path), Location.parse(given)
        if location == run:
            return None
        if location.parent == run and self._is_ours(given):
            return given
        if not job.handle.has_commit():
            return given
        if job.trainer.is_global_zero:
            logger.warning(
                "%s has checkpoints, so fit resumes from there and not from %s. To "
                "start from that again, give AsyncCheckpoint a new path.",
                run,
                location,
            )
        return None

    def _load_model_for_hooks(self) -> None:
        """A callback's hook may look at the weights. ``fit`` loads them again later."""
        job = self._job
        if job.has_callback_load_hooks or not self._is_fit:
            job.objects["model"] = job.trainer.strategy.model
            job.load(self._path, only=["model"], is_logged=not self._is_fit)

    def _load_weights(self, edits: Edits) -> None:
        job = self._job
        if not self._is_fit:
            self._load_for_evaluation(edits)
            return
        if edits.new or edits.removed:
            hooks.warn_of_ignored_change(job, hooks.WEIGHTS)
        if any(overrides(each, "on_load_checkpoint") for each in job.hooked_callbacks):
            self._load_model_for_hooks()

    def _load_for_evaluation(self, edits: Edits) -> None:
        """Take what Lightning would: an average, and the hooks' own weights."""
        job, source, replaced = self._job, self.source, edits.replaced
        assert source
        if edits.removed and not job.module.strict_loading:
            live = job.module.state_dict()
            replaced = replaced | {key: live[key].clone() for key in edits.removed}
        name, model = "model", job.trainer.strategy.model
        if f"{AVERAGE}/n_averaged" in source.names():
            name, model = AVERAGE, _Averaged(model)
        job.objects[name] = model
        job.load(source, only=[name])
        if replaced:
            job.module.load_state_dict(replaced, strict=False)


class _Averaged(nn.Module):
    """Gives a module the names that it has in an ``AveragedModel``."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.register_buffer("n_averaged", torch.tensor(0))
