"""The ``checkpoint`` dict that Lightning's hooks fill and read, without any gather."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from asyncckpt import Checkpoint
from asyncckpt.integrations.interface import (
    digest_of,
    is_secret_key,
    is_storable,
    logger,
    unwrapped_key,
    without_secrets,
)
from asyncckpt.integrations.lightning.job import Job
from asyncckpt.integrations.lightning.packages import Patches, overrides

_WEIGHTS = "state_dict"
# Hooks may read these, but the objects themselves are what is saved and restored.
OUTLINES = ("optimizer_states", "lr_schedulers")
_HPARAMS = ("hyper_parameters", "datamodule_hyper_parameters")


def collect(job: Job) -> dict[str, Any]:
    """Return what Lightning would save, less the weights and the moments."""
    trainer, connector = job.trainer, job.trainer._checkpoint_connector
    hooked = job.module, *job.hooked_callbacks
    has_hooks = any(overrides(each, "on_save_checkpoint") for each in hooked)
    weights = _live_weights(job.module) if has_hooks else {}
    with _running_hooks(job, "on_save_checkpoint") as patches:
        patches.set(connector, "_get_lightning_module_state_dict", weights.copy)
        patches.set(trainer.strategy, "optimizer_state", _outline)
        patches.set(trainer.fit_loop, "on_save_checkpoint", dict)  # asks the loaders
        checkpoint: dict[str, Any] = connector.dump_checkpoint(weights_only=False)
    live = set(map(id, weights.values()))
    left = checkpoint.get(_WEIGHTS) or {}
    checkpoint[_WEIGHTS] = {k: v for k, v in left.items() if id(v) not in live}
    for key in _HPARAMS:
        checkpoint.pop(f"{key.removesuffix('hyper_parameters')}hparams_type", None)
        if key in checkpoint:
            checkpoint[key] = _fit_to_store(checkpoint[key])
    return checkpoint


def give(job: Job, checkpoint: dict[str, Any], source: Checkpoint) -> dict[str, Any]:
    """Run the load hooks, and restore the data module and the callbacks.

    Returns the dict as the hooks have left it.
    """
    trainer, weights = job.trainer, StoredWeights.of(source)
    weights.update(checkpoint.get(_WEIGHTS, {}))
    checkpoint = checkpoint | {_WEIGHTS: weights}
    before = {key: digest_of(checkpoint.get(key)) for key in OUTLINES}
    with _running_hooks(job, "on_load_checkpoint"):
        run_load_hooks(trainer, checkpoint)
    for key in OUTLINES:
        if trainer.is_global_zero and before[key] != digest_of(checkpoint.get(key)):
            logger.warning(
                "on_load_checkpoint changed checkpoint[%r], which has no effect: the "
                "saved state is restored. Change the live objects in on_train_start.",
                key,
            )
    return checkpoint


def run_load_hooks(trainer: Any, checkpoint: dict[str, Any]) -> None:
    connector = trainer._checkpoint_connector
    with Patches() as patches:
        patches.set(connector, "_loaded_checkpoint", checkpoint)
        patches.set(trainer.strategy, "load_model_state_dict", lambda *_, **__: None)
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()


def replaced_weights(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the weights that hooks have put in place of the model's own."""
    weights = checkpoint.get(_WEIGHTS, {})
    entries = weights.data if isinstance(weights, StoredWeights) else weights
    return {k: v for k, v in entries.items() if not isinstance(v, partial)}


class StoredWeights(UserDict[str, Any]):
    """A checkpoint's weights. Each is read, whole, only if a hook asks for it."""

    @classmethod
    def of(cls, source: Checkpoint) -> StoredWeights:
        names = (name for name in source.names() if name.startswith("model/"))
        return cls({n.removeprefix("model/"): partial(source.read, n) for n in names})

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value() if isinstance(value, partial) else value


@contextmanager
def _running_hooks(job: Job, hook: str) -> Iterator[Patches]:
    with Patches() as patches:
        for callback in job.averaging_callbacks:
            patches.set(callback, hook, lambda *_: None)
        yield patches


def _live_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return this rank's own tensors. FSDP's ``state_dict`` would gather them."""
    is_fsdp = hasattr(module, "_flat_param") or any(
        isinstance(each, FullyShardedDataParallel) for each in module.modules()
    )
    if not is_fsdp:
        return module.state_dict()
    named = (
        *module.named_parameters(remove_duplicate=False),
        *module.named_buffers(remove_duplicate=False),
    )
    return {unwrapped_key(name): tensor.detach() for name, tensor in named}


def _outline(optimizer: Any) -> dict[str, Any]:
    groups = [
        {key: value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]
    return {"state": {}, "param_groups": list(map(_fit_to_store, groups))}


def _fit_to_store(settings: Mapping[Any, Any]) -> dict[Any, Any]:
    """Leave out credentials, and the classes and modules that only pickle can store."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            value = _fit_to_store(value)
        elif isinstance(value, str):
            value = without_secrets(value)
        if is_storable(value) and not is_secret_key(str(key)):
            kept[key] = value
    return kept
