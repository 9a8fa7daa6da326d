"""Starts a job from a checkpoint that Lightning wrote, under any strategy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from fsspec.core import url_to_fs

from asyncckpt import UnsupportedStateError, UsageError
from asyncckpt.integrations.interface import Location, digest_of
from asyncckpt.integrations.lightning import hooks
from asyncckpt.integrations.lightning.job import TrainerJob
from asyncckpt.integrations.lightning.packages import Patches, overrides, package_of

# Where its sharded formats keep all but the weights and the moments: those of FSDP
# and ModelParallelStrategy, of ZeRO-1 and ZeRO-2, and of ZeRO-3.
_VALUE_FILES = (
    "meta.pt",
    "checkpoint/mp_rank_00_model_states.pt",
    "checkpoint/zero_pp_rank_0_mp_rank_00_model_states.pt",
)


def is_left_to_lightning(trainer: Any, path: str) -> bool:
    """Whether it is one file, for a job that keeps its weights whole."""
    if trainer.strategy.restore_checkpoint_after_setup:
        return False
    return is_download(path) or _values_file(path) == path


def is_download(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def load_values(
    job: TrainerJob,
    path: str,
    weights_only: bool | None,
    load_weights: Callable[[], None],
) -> dict[str, Any]:
    """Read the Python values as Lightning does, and give them to the hooks."""
    trainer, file = job.trainer, _values_file(path)
    if file.endswith("_model_states.pt") and weights_only is None:
        weights_only = False  # as DeepSpeed reads them
    values = trainer.strategy.checkpoint_io.load_checkpoint(
        file, weights_only=weights_only
    )
    migration = package_of(trainer).utilities.migration.utils
    checkpoint: dict[str, Any] = migration._pl_migrate_checkpoint(values, path)
    if trainer.state.fn == "fit" and "lr_schedulers" not in checkpoint:
        raise UsageError(
            f"{Location.parse(path)} holds only weights, so fit cannot resume from it. "
            "Start from it with load_from_checkpoint, and no ckpt_path."
        )
    given, digests = dict(checkpoint.get(hooks.WEIGHTS, {})), []
    is_hooked = overrides(job.module, "on_load_checkpoint")
    watched = [each for each in given.values() if is_hooked and torch.is_tensor(each)]
    before = digest_of(watched)

    def load() -> None:
        left = checkpoint.get(hooks.WEIGHTS, {})
        is_same = left.keys() == given.keys() and all(left[k] is given[k] for k in left)
        if not is_same or digest_of(watched) != before:
            raise _changed_weights(path)
        load_weights()
        if job.has_callback_load_hooks:
            digests.append(digest_of(list(job.module.parameters())))

    hooks.run_load_hooks(trainer, checkpoint, load)
    if digests:
        is_changed = digests != [digest_of(list(job.module.parameters()))]
        if trainer.strategy.reduce_boolean_decision(is_changed, all=False):
            raise _changed_weights(path)
    return checkpoint


def load_training_state(job: TrainerJob, path: str, checkpoint: dict[str, Any]) -> None:
    """Re-cut the weights and the moments, and leave the rest to Lightning."""
    connector = job.trainer._checkpoint_connector
    names = [n for n in job.objects if n.partition("_")[0] in ("model", "optimizer")]
    job.load(path, only=names)
    with Patches() as patches:
        patches.set(connector, "_loaded_checkpoint", checkpoint)
        connector.restore_precision_plugin_state()
        connector.restore_loops()
        connector.restore_lr_schedulers()


def _changed_weights(path: str) -> UnsupportedStateError:
    return UnsupportedStateError(
        f"on_load_checkpoint changes the weights of {Location.parse(path)}, which "
        "works only with one .ckpt file and whole weights. Resume such a file for one "
        "step on one device or under DDP, and go on from that run."
    )


def _values_file(path: str) -> str:
    filesystem, _ = url_to_fs(path)
    files = (f"{path.rstrip('/')}/{name}" for name in _VALUE_FILES)
    return next(filter(filesystem.isfile, files), path)
