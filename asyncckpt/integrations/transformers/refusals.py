"""Refuses, before training starts, the settings that cannot be honoured."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import Trainer
from transformers.utils import (
    is_sagemaker_mp_enabled,
    is_torch_xla_available,
)

from asyncckpt import MissingDependencyError, UsageError
from asyncckpt.integrations.interface import Location, format_truncated
from asyncckpt.integrations.transformers.overrides import LOAD_METHODS, SAVE_METHODS

_OPTIONS = (
    "storage_options",
    "keep_every",
    "every",
    "preemption_signals",
    "overlap",
    "host_memory",
    "timeout",
    "arrival_timeout",
    "max_outage",
    "local",
    "on_commit",
)
# Were one of these renamed, Trainer would silently stop calling our version.
_OVERRIDDEN = (
    "_validate_args",
    "_init_training_state",
    "_prepare_for_training",
    "_run_epoch",
    "get_resumed_dataloader",
    "_maybe_log_save_evaluate",
    "_finalize_training",
    "_load_best_model",
    *SAVE_METHODS,
    *LOAD_METHODS,
)
_TRUE = ("1", "on", "yes", "true")
# Callbacks that upload a `checkpoint-N` folder: the switch, its default, its values.
_UPLOADERS = {
    "WandbCallback": ("WANDB_LOG_MODEL", "", ("checkpoint",)),
    "MLflowCallback": ("HF_MLFLOW_LOG_ARTIFACTS", "", _TRUE),
    "ClearMLCallback": ("CLEARML_LOG_MODEL", "true", _TRUE),
}


def check_class(cls: type, mixin: type) -> None:
    if missing := [name for name in _OVERRIDDEN if not hasattr(Trainer, name)]:
        raise MissingDependencyError(
            f"The Trainer of transformers {transformers.__version__} has no "
            f"{format_truncated(missing, 3)}. Install a supported version with: "
            'pip install --upgrade "transformers>=5.27"'
        )
    if Trainer in cls.__mro__[: cls.__mro__.index(mixin)]:
        raise UsageError(
            f"{mixin.__name__} has no effect after the trainer. Put it first, as in "
            f"class {cls.__name__}({mixin.__name__}, Trainer)."
        )


def check_options(options: object) -> dict[str, Any]:
    if not isinstance(options, Mapping | None):
        raise UsageError(
            f"checkpoint_options must be a dict, not {type(options).__name__}."
        )
    if unknown := [key for key in options or () if key not in _OPTIONS]:
        raise UsageError(
            f"checkpoint_options has no {format_truncated(map(repr, unknown))}. It "
            f"takes {', '.join(_OPTIONS)}. save_total_limit and "
            "metric_for_best_model in the training arguments say what else is kept."
        )
    return dict(options or {})


def check_arguments(args: Any, path: str) -> None:
    saves = args.save_strategy != "no"
    if args.push_to_hub and saves and args.hub_strategy != "end":
        raise UsageError(
            "Background checkpoints cannot be pushed to the Hub. Set "
            "hub_strategy='end' to push the final model alone."
        )
    if args.push_to_hub and _is_pushed(path, args.output_dir):
        raise UsageError(
            f"push_to_hub would upload the checkpoints in {path}. Choose a "
            "checkpoint_path outside output_dir, or leave it out."
        )
    if args.save_on_each_node:
        raise UsageError(
            "save_on_each_node cannot be honoured: a checkpoint is one folder that all "
            "ranks write to. Turn it off, and give a shared folder or a bucket as "
            "checkpoint_path."
        )
    if args.enable_jit_checkpoint:
        raise UsageError(
            "enable_jit_checkpoint saves in the middle of an update, and on each rank "
            "at its own step. Turn it off, and pass "
            "checkpoint_options={'preemption_signals': ['SIGTERM']}."
        )
    optimizer = str(getattr(args.optim, "value", args.optim))
    if optimizer.endswith(("_layerwise", "adalomo")) and not args.save_only_model:
        raise UsageError(
            f"optim={optimizer!r} keeps state outside its state_dict, so a resumed run "
            "would lose it. Choose another optimizer, or set save_only_model=True."
        )
    if is_torch_xla_available() or is_sagemaker_mp_enabled():
        raise UsageError(
            "asyncckpt supports neither XLA nor SageMaker model parallelism. Use the "
            "plain Trainer."
        )


def check_training(trainer: Any, trial: object) -> None:
    if trainer.args.save_strategy == "no":
        return
    sharding = getattr(
        getattr(trainer.model, "config", None), "distributed_config", None
    )
    if trainer.is_distributed_loading_by_transformers and (
        getattr(sharding, "pp_size", 1) > 1
    ):
        raise UsageError(
            "Trainer cannot train a model loaded with pp_size above 1: no gradient "
            "passes between its stages. Use fsdp_size, tp_size and ep_size."
        )
    if trial is not None:
        raise UsageError(
            "The trials of a hyperparameter search cannot share one checkpoint_path. "
            "Search with save_strategy='no', or with the plain Trainer."
        )
    callbacks = trainer.callback_handler.callbacks
    names = {cls.__name__ for callback in callbacks for cls in type(callback).__mro__}
    for name, (switch, default, values) in _UPLOADERS.items():
        if name in names and os.environ.get(switch, default).lower() in values:
            raise UsageError(
                f"{name} would upload checkpoint-N folders, which hold no model. Set "
                f"{switch}=false, and upload from checkpoint_options['on_commit']."
            )


def _is_pushed(path: str, output_dir: str) -> bool:
    """Whether ``push_to_hub`` would upload it. It skips ``_*`` and ``checkpoint-*``."""
    location, top = Location.parse(path), os.path.realpath(output_dir)
    if not Path(str(location)).is_relative_to(top):  # a URL never is
        return False
    return not os.path.relpath(location.path, top).startswith(("_", "checkpoint-"))
