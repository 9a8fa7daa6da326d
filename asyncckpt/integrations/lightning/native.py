"""Starts a job from a checkpoint that Lightning wrote, under any strategy."""

from __future__ import annotations

from typing import Any

from fsspec.core import url_to_fs

from asyncckpt import UsageError
from asyncckpt.integrations.interface import Location
from asyncckpt.integrations.lightning import hooks
from asyncckpt.integrations.lightning.job import Job
from asyncckpt.integrations.lightning.packages import Patches, package_of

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


def load_values(job: Job, path: str, weights_only: bool | None) -> dict[str, Any]:
    """Read the Python values as Lightning does, and give them to the hooks."""
    trainer, file = job.trainer, _values_file(path)
    if file.endswith("_model_states.pt") and weights_only is None:
        weights_only = False  # as DeepSpeed reads them
    values = trainer.strategy.checkpoint_io.load_checkpoint(
        file, weights_only=weights_only
    )
    migration = package_of(trainer).utilities.migration.utils
    checkpoint: dict[str, Any] = migration._pl_migrate_checkpoint(values, path)
    hooks.run_load_hooks(trainer, checkpoint)
    return checkpoint


def load(job: Job, path: str, checkpoint: dict[str, Any], *, is_fit: bool) -> None:
    """Re-cut the weights and the moments, and leave the rest to Lightning."""
    connector = job.trainer._checkpoint_connector
    if is_fit and "lr_schedulers" not in checkpoint:
        raise UsageError(
            f"{Location.parse(path)} holds only weights, so fit cannot resume from it. "
            "Start from it with load_from_checkpoint, and no ckpt_path."
        )
    names = [n for n in job.objects if n.partition("_")[0] in ("model", "optimizer")]
    job.handle.load(path, only=names, strict=job.module.strict_loading)
    if is_fit:
        with Patches() as patches:
            patches.set(connector, "_loaded_checkpoint", checkpoint)
            connector.restore_precision_plugin_state()
            connector.restore_loops()
            connector.restore_lr_schedulers()


def _values_file(path: str) -> str:
    filesystem, _ = url_to_fs(path)
    files = (f"{path.rstrip('/')}/{name}" for name in _VALUE_FILES)
    return next(filter(filesystem.isfile, files), path)
