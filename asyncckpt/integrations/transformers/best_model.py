"""Loads the best model at the end of training, through a subclass's own code."""

from __future__ import annotations

import os
from typing import Any

from transformers import utils

from asyncckpt.integrations.transformers import overrides
from asyncckpt.integrations.transformers.checkpoints import Checkpoints
from asyncckpt.integrations.transformers.folders import is_trainers_own
from asyncckpt.integrations.transformers.overrides import overriders
from asyncckpt.integrations.transformers.plain_formats import PlainFolder

_WEIGHTS = (
    utils.SAFE_WEIGHTS_NAME,
    utils.SAFE_WEIGHTS_INDEX_NAME,
    utils.WEIGHTS_NAME,
    utils.ADAPTER_SAFE_WEIGHTS_NAME,
    utils.ADAPTER_WEIGHTS_NAME,
)


class BestModel:
    """Shows overrides the folder of their own files as ``best_model_checkpoint``."""

    def __init__(self, trainer: Any, checkpoints: Checkpoints) -> None:
        self._trainer, self._checkpoints = trainer, checkpoints
        self._path = ""
        self._folder: str | None = None  # None if Trainer's own code can load it
        self._is_loaded = False

    def call(self, load_best_model: Any) -> None:
        """Call ``_load_best_model``, with every override."""
        trainer, state = self._trainer, self._trainer.state
        self._path = folder = state.best_model_checkpoint
        if self._checkpoints.checkpointer.preempted:
            return
        if is_trainers_own(folder) and PlainFolder(trainer, folder).is_for_trainer():
            load_best_model()
            return
        self._folder, self._is_loaded = folder, False
        writes_weights = overriders(trainer, "save_model", "_save")
        if writes_weights or overriders(trainer, "_load_best_model"):
            found = self._checkpoints.peek(self._path)
            self._folder = folder = str(found.files)
            has_weights = not found.is_plain and any(
                os.path.isfile(f"{folder}/{name}") for name in _WEIGHTS
            )
            if writes_weights and has_weights and not overrides.is_sharded(trainer):
                self._folder = None
        state.best_model_checkpoint = folder
        try:
            with overrides.warn_if_file_is_missing(
                trainer, folder, set(), "_load_best_model"
            ):
                load_best_model()
            if self._folder and not self._is_loaded:  # no override called super()
                self.load()
        finally:
            state.best_model_checkpoint = self._path

    def is_ours(self, folder: str) -> bool:
        return str(folder) == self._folder

    def load(self) -> None:
        self._is_loaded = True
        self._checkpoints.load_model(self._path)
