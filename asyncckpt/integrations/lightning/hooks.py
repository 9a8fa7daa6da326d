"""The ``checkpoint`` dict that Lightning's hooks fill and read."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from asyncckpt import Checkpoint
from asyncckpt.integrations.interface import (
    digest_of,
    is_secret_key,
    is_storable,
    logger,
    without_anneal_func,
    without_secrets,
)
from asyncckpt.integrations.lightning import pruning, weights
from asyncckpt.integrations.lightning.job import TrainerJob
from asyncckpt.integrations.lightning.packages import Patches, callbacks_of, overrides

WEIGHTS = "state_dict"
# Hooks may read these, but the objects themselves are what is saved and restored.
OUTLINES = ("optimizer_states", "lr_schedulers")
_HPARAMS = ("hyper_parameters", "datamodule_hyper_parameters")


def collect(job: TrainerJob) -> dict[str, Any]:
    """Return what Lightning would save, less the weights and the moments."""
    trainer, connector = job.trainer, job.trainer._checkpoint_connector
    hooked = job.module, *job.hooked_callbacks
    has_hooks = any(overrides(each, "on_save_checkpoint") for each in hooked)
    live = weights.live_weights(job.module) if has_hooks else {}
    with _skipping_averages(job, "on_save_checkpoint") as patches:
        patches.set(connector, "_get_lightning_module_state_dict", live.copy)
        patches.set(trainer.strategy, "optimizer_state", _outline)
        patches.set(trainer.fit_loop, "on_save_checkpoint", dict)  # asks the loaders
        checkpoint: dict[str, Any] = connector.dump_checkpoint(weights_only=False)
    checkpoint[WEIGHTS] = weights.pack(checkpoint.get(WEIGHTS) or {}, live)
    for callback in callbacks_of(trainer, "StochasticWeightAveraging"):
        state = checkpoint.get("callbacks", {}).get(callback.state_key, {})
        if scheduler := state.get("scheduler_state"):
            state["scheduler_state"] = without_anneal_func(scheduler)
    if "lr_schedulers" in checkpoint:
        checkpoint["lr_schedulers"] = _fit_to_store(checkpoint["lr_schedulers"])
    for key in _HPARAMS:
        checkpoint.pop(f"{key.removesuffix('hyper_parameters')}hparams_type", None)
        if key in checkpoint:
            checkpoint[key] = _fit_to_store(checkpoint[key])
    return checkpoint


def give(
    job: TrainerJob,
    saved: dict[str, Any],
    source: Checkpoint,
    load_weights: Callable[[weights.Edits], None],
) -> dict[str, Any]:
    """Run the load hooks on what `collect` returned. Return the dict after them."""
    stored = weights.StoredWeights.unpack(saved[WEIGHTS], source)
    checkpoint = saved | {WEIGHTS: stored}
    before = {key: digest_of(checkpoint.get(key)) for key in OUTLINES}

    def load() -> None:
        pruning.add_masks(job.module, source)
        load_weights(stored.edits(checkpoint.get(WEIGHTS, {}), job.module))

    with _skipping_averages(job, "on_load_checkpoint"):
        run_load_hooks(job.trainer, checkpoint, load)
    for key in OUTLINES:
        if before[key] != digest_of(checkpoint.get(key)):
            warn_of_ignored_change(job, key)
    checkpoint.pop(WEIGHTS, None)
    return checkpoint


def run_load_hooks(
    trainer: Any, checkpoint: dict[str, Any], load_weights: Callable[[], None]
) -> None:
    """In Lightning's order: the module's hook, the weights, the data and callbacks."""
    connector = trainer._checkpoint_connector
    with Patches() as patches:
        patches.set(connector, "_loaded_checkpoint", checkpoint)
        patches.set(
            trainer.strategy, "load_model_state_dict", lambda *_, **__: load_weights()
        )
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()


def warn_of_ignored_change(job: TrainerJob, key: str) -> None:
    if job.trainer.is_global_zero and job.trainer.state.fn == "fit":
        logger.warning(
            "on_load_checkpoint changed checkpoint[%r], which has no effect: the saved "
            "state is restored. Change the live objects in on_train_start.",
            key,
        )


@contextmanager
def _skipping_averages(job: TrainerJob, hook: str) -> Iterator[Patches]:
    with Patches() as patches:
        for callback in job.averaging_callbacks:
            patches.set(callback, hook, lambda *_: None)
        yield patches


def _outline(optimizer: Any) -> dict[str, Any]:
    groups = [
        {key: value for key, value in group.items() if key != "params"}
        for group in optimizer.param_groups
    ]
    return {"state": {}, "param_groups": _fit_to_store(groups)}


def _fit_to_store(value: Any) -> Any:
    """Leave out credentials, and the classes and modules that only pickle can store."""
    if isinstance(value, str):
        return without_secrets(value)
    if isinstance(value, Mapping):
        items = ((key, _fit_to_store(each)) for key, each in value.items())
        return {k: v for k, v in items if is_storable(v) and not is_secret_key(str(k))}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(_fit_to_store, value))
    if isinstance(value, Sequence) and type(value).__module__.startswith("omegaconf"):
        return list(map(_fit_to_store, value))
    return value
