"""Tells who reads a plain ``Trainer``'s ``checkpoint-N``: that class, or our loader.

Trainer keeps every folder that it reads rightly, so that those resume as they always
have, whatever the optimizer. Our loader gets the rest, and refuses what does not fit.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from asyncckpt.integrations.transformers.overrides import overriders

_SIGNS = {
    "whole": "optimizer.pt",
    "FULL_STATE_DICT": "pytorch_model_fsdp.bin",
    "SHARDED_STATE_DICT": "pytorch_model_fsdp_0",
}
_GENERATORS = re.compile(r"rng_state(?:_([0-9]+))?\.pth")
_PARTITION = re.compile(r"global_step[0-9]+/(?:bf16_)?zero_pp_rank_.*_optim_states\.pt")
_STAGE_3 = re.compile(r"global_step[0-9]+/zero_pp_rank_.*_model_states\.pt")


class PlainFolder:
    """A local ``checkpoint-N``. Making one is a collective."""

    def __init__(self, trainer: Any, path: str) -> None:
        self._trainer, self._path = trainer, Path(path)
        paths = (*self._path.glob("*"), *self._path.glob("global_step*/*"))
        names = [each.relative_to(self._path).as_posix() for each in paths]
        if trainer.args.world_size > 1:  # Each node may have only its own ranks' files.
            names = gather_object(names if trainer.is_local_process_zero() else [])
        self._names = set(names)

    @property
    def ranks(self) -> int | None:
        """How many saved it. Nothing tells that after ``save_only_model``."""
        matches = filter(None, map(_GENERATORS.fullmatch, self._names))
        return max((int(match[1] or 0) + 1 for match in matches), default=None)

    def is_for_trainer(self) -> bool:
        trainer, saved = self._trainer, self._formats()
        if trainer.is_distributed_loading_by_transformers:
            return False
        if "latest" in self._names and not (saved or trainer.is_deepspeed_enabled):
            return False  # DeepSpeed's folder is gone, which our loader reports.
        if trainer.is_deepspeed_enabled:
            return self._is_universal() or _engine_format(trainer) in saved
        if trainer.is_fsdp_enabled and saved:
            return _fsdp_format(trainer) in saved
        if trainer.is_fsdp_enabled:  # Without those files, only a subclass knows how.
            return bool(overriders(trainer, "_load_from_checkpoint", trl=False))
        return ("whole" in saved or not saved) and not self._has_converted_weights()

    def missing(self) -> list[str]:
        """Name what a whole save has and this lacks. Trainer would not say."""
        saved = self._formats()
        if not self.ranks or self._trainer.is_deepspeed_enabled:
            return []
        if overriders(self._trainer, "_load_optimizer_and_scheduler", trl=False):
            return []  # A subclass may keep them under other names.
        found = {"optimizer": saved, "scheduler": "scheduler.pt" in self._names}
        return [name for name, is_there in found.items() if not is_there]

    def _formats(self) -> set[str]:
        """The forms in which it holds an optimizer. Only ZeRO's depend on the ranks."""
        names = self._names
        formats = {form for form, sign in _SIGNS.items() if sign in names}
        if any(name.startswith("global_step") for name in names):
            partitions = sum(bool(_PARTITION.fullmatch(name)) for name in names)
            formats.add(_zero_format(any(map(_STAGE_3.fullmatch, names)), partitions))
        return formats

    def _is_universal(self) -> bool:
        config = self._trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        return bool(config.get("checkpoint", {}).get("load_universal"))

    def _has_converted_weights(self) -> bool:
        """Whether ``save_pretrained`` renamed or split weights, such as experts.

        Trainer would leave those as they are, with only a warning.
        """
        model = self._trainer.model
        if not isinstance(model, PreTrainedModel):
            return False
        live = model.state_dict()
        if not (unknown := self._weight_names() - live.keys()):
            return False
        empty = {key: w.to("meta") for key, w in live.items() if torch.is_tensor(w)}
        return not unknown.isdisjoint(revert_weight_conversion(model, empty))

    def _weight_names(self) -> set[str]:
        if (file := self._path / SAFE_WEIGHTS_NAME).is_file():
            with safe_open(file, "pt") as weights:
                return set(weights.keys())
        if (index := self._path / SAFE_WEIGHTS_INDEX_NAME).is_file():
            return set(json.loads(index.read_text())["weight_map"])
        return set()


def _fsdp_format(trainer: Any) -> str | None:
    plugin = trainer.accelerator.state.fsdp_plugin
    form = str(plugin.state_dict_type.name)
    # accelerate fills only the moments that exist, and a new FSDP1 optimizer has none.
    loses_moments = plugin.fsdp_version == 1 and form == "SHARDED_STATE_DICT"
    return None if loses_moments else form


def _engine_format(trainer: Any) -> str:
    config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    stage = config.get("zero_optimization", {}).get("stage", 0)
    return _zero_format(stage == 3, trainer.args.world_size if stage else 0)


def _zero_format(is_stage_3: bool, partitions: int) -> str:
    return f"ZeRO-{3 if is_stage_3 else 2} in {partitions} parts"
